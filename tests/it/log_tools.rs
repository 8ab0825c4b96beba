//! `replay` and `report`, on logs as servers write them.

use std::fs::File;
use std::io::Write;

use flate2::Compression;
use flate2::write::GzEncoder;
use serde_json::{Value, json};

use crate::harness::{Folder, Output, Setup, pause, penstock, run};

/// A combined line, `second` seconds after 10:00 UTC.
pub fn line(ip: &str, second: u32, target: &str) -> String {
    let (minute, second) = (second / 60, second % 60);
    format!("{ip} - - [17/May/2030:10:{minute:02}:{second:02} +0000] \"GET {target} HTTP/1.1\" 200 5 \"-\" \"curl\"\n")
}

pub fn at(seconds: &[u32]) -> String {
    seconds.iter().map(|second| line("192.0.2.1", *second, "/")).collect()
}

fn gzip(text: &str) -> Vec<u8> {
    let mut encoder = GzEncoder::new(Vec::new(), Compression::fast());
    encoder.write_all(text.as_bytes()).unwrap();
    encoder.finish().unwrap()
}

/// Runs `command` on the logs `0.log`, `1.log` and so on.
pub async fn tool(command: &str, rules: &str, logs: &[impl AsRef<[u8]>]) -> Output {
    let folder = Folder::new();
    folder.write("rules.yaml", format!("rules: [{rules}]"));
    let mut command = penstock(command.split(' ').chain(["--rules", "rules.yaml"]));
    for (index, log) in logs.iter().enumerate() {
        folder.write(&format!("{index}.log"), log);
        command.arg(format!("{index}.log"));
    }
    run(command.current_dir(folder.root())).await
}

pub async fn replay(rules: &str, logs: &[impl AsRef<[u8]>]) -> Value {
    tool("replay --json", rules, logs).await.json()
}

pub async fn report(flags: &str, logs: &[impl AsRef<[u8]>]) -> Value {
    tool(format!("report --json {flags}").trim(), "", logs).await.json()
}

pub fn top(counts: &[(&str, u64)]) -> Value {
    counts.iter().map(|(key, count)| json!({"key": key, "count": count})).collect()
}

const ONE_IN_TEN: &str = "{name: r, limit: 1/10s, algorithm: sliding_window_log}";

#[tokio::test]
async fn replay_gives_each_rules_figures() {
    let log = at(&[0, 1, 9, 10, 11, 40]) + &line("192.0.2.2", 41, "/") + &line("192.0.2.3", 42, "/admin/x");
    let rules = "{name: r, limit: 2/10s, algorithm: sliding_window_log}, \
                 {name: wall, match: {path: /admin/*}, action: block}";
    let expected = json!({
        "requests": 8, "skipped": 0, "allowed": 6, "limited": 1, "blocked": 1, "invalid": 0,
        "rules": [
            {"name": "r", "shadow": false, "matched": 7, "limited": 1, "clients": 2, "clients_limited": 1,
             "peak": {"p50": 1, "p99": 3, "max": 3}, "top": [{"key": "192.0.2.1", "limited": 1}]},
            {"name": "wall", "shadow": false, "matched": 1, "limited": 1, "clients": 1, "clients_limited": 1,
             "peak": null, "top": [{"key": "192.0.2.3", "limited": 1}]},
        ],
    });
    assert_eq!(replay(rules, &[&log]).await, expected);
    let table = tool("replay", rules, &[&log]).await;
    assert!(table.success().starts_with("8 requests: 6 allowed, 1 limited, 1 blocked"), "{table:?}");
}

#[tokio::test]
async fn every_rule_that_refuses_counts_it_and_a_shadow_rule_refuses_nothing() {
    let rules = "{name: a, limit: 3/hour}, {name: b, limit: 3/hour}, {name: c, limit: 1/hour, shadow: true}";
    let replayed = replay(rules, &[at(&[0, 1, 2, 3, 4])]).await;
    assert_eq!([&replayed["allowed"], &replayed["limited"]], [3, 2]);
    assert_eq!([0, 1, 2].map(|rule| replayed["rules"][rule]["limited"].clone()), [2, 2, 4]);
}

#[tokio::test]
async fn replay_charges_by_the_logged_status_and_bans() {
    let failing = at(&[3, 4, 5]).replace(" 200 ", " 401 ");
    let rule = "{name: r, limit: 2/minute, algorithm: sliding_window_log, count_status: [401], ban: 5m}";
    let replayed = replay(rule, &[at(&[0, 1, 2]) + &failing + &at(&[200, 400])]).await;
    assert_eq!([&replayed["allowed"], &replayed["limited"]], [6, 2]);
}

#[tokio::test]
async fn lines_are_put_in_order_and_files_merged_by_time() {
    for logs in [vec![at(&[300, 0, 20, 10])], vec![at(&[1000, 2000]), at(&[0, 1500])]] {
        let output = tool("replay --json", ONE_IN_TEN, &logs).await;
        assert_eq!((&output.json()["allowed"], output.stderr.as_str()), (&json!(4), ""));
    }
    let other_zone = line("192.0.2.1", 5, "/").replace("10:00:05 +0000", "04:30:05 -0530");
    assert_eq!(replay(ONE_IN_TEN, &[at(&[0]) + &other_zone]).await["limited"], 1);
}

#[tokio::test]
async fn equal_times_keep_the_order_in_which_they_were_written() {
    let log = line("192.0.2.9", 7, "/") + &line("192.0.2.1", 7, "/");
    let replayed = replay("{name: r, key: global, limit: 1/hour}, {name: s, limit: 1/hour}", &[log + &at(&[8])]).await;
    assert_eq!(replayed["rules"][1]["limited"], 0, "192.0.2.1 came second, so it was never charged");
}

#[tokio::test]
async fn lines_too_far_out_of_order_get_a_warning() {
    let output = tool("replay --json", ONE_IN_TEN, &[at(&[1000, 2000, 0])]).await;
    assert_eq!(output.json()["requests"], 3);
    assert!(output.stderr.contains("1 request(s) were logged more than 5 minutes out of order"), "{output:?}");
}

#[tokio::test]
async fn a_rule_that_needs_what_the_log_lacks_is_named() {
    let rules = "{name: keys, key: header.x-api-key, limit: 1/hour}, {name: places, concurrency: 1}, \
                 {name: bots, match: {header.user-agent: cu*, query.q: a b}, action: block}";
    let output = tool("replay --json", rules, &[line("192.0.2.1", 0, "/?q=a+b")]).await;
    assert_eq!(output.json()["blocked"], 1);
    assert!(output.stderr.contains("rule keys needs what the log lacks: header.x-api-key"), "{output:?}");
    assert!(output.stderr.contains("rule places") && !output.stderr.contains("bots"), "{output:?}");
}

#[tokio::test]
async fn lines_as_servers_write_them_are_read_or_skipped_and_never_misread() {
    let log = r#"192.0.2.1 - - [17/May/2030:10:00:00 +0000] "GET /main?a=1 HTTP/1.1" 200 5 "-" "curl" "198.51.100.9"
2001:db8::1 - bob [17/May/2030:12:00:01 +0200] "POST //main/ HTTP/2.0" 201 -
192.0.2.1 - - [17/May/2030:10:00:02 +0000] "-" 400 0 "-" "-"
192.0.2.1 - - [17/May/2030:10:00:03 +0000] "\x16\x03\x01 \x02" 400 0 "-" "-"
::ffff:192.0.2.1 - "" [17/May/2030:10:00:04 +0000] "GET /caf\xC3\xA9\x22 HTTP/1.1" 404 0 "-" "a \"b\" \\"
2001:db8::2 - a [01/Jan/2001:00:00:00 +0000] \" b [17/May/2030:10:00:05 +0000] "GET /caf%C3%A9\" HTTP/1.1" 401 0
host.test - - [17/May/2030:10:00:06 +0000] "GET / HTTP/1.1" 200 5
192.0.2.1 - - [31/Feb/2030:10:00:07 +0000] "GET / HTTP/1.1" 200 5
192.0.2.1 - - [17/May/2030:10:00:08 +0000] "GET http://a.test/main HTTP/1.1" 200 5 "-" "Mozil
192.0.2.1 - - [17/May/2030:10:00:09 +0000] "GET /cut-o"#;
    let utf_16: Vec<_> = format!("\u{feff}{log}").encode_utf16().flat_map(u16::to_le_bytes).collect();
    let windows = format!("\u{feff}{}", log.replace('\n', "\r\n"));
    for saved in [log.into(), windows.into_bytes(), utf_16, gzip(log)] {
        let expected = json!({"requests": 5, "skipped": 5, "top": top(&[("/main", 3), ("/café\"", 2)])});
        assert_eq!(report("--by path --since 2030-01-01", &[&saved]).await, expected);
    }
    assert_eq!(report("", &[log]).await["top"], top(&[("192.0.2.1", 3), ("2001:db8::/64", 2)]));
    let users = top(&[("a [01/Jan/2001:00:00:00 +0000] \" b", 1), ("bob", 1)]);
    assert_eq!(report("--by user", &[log]).await["top"], users);

    let output = tool("replay --json", ONE_IN_TEN, &[log]).await;
    assert_eq!([&output.json()["requests"], &output.json()["skipped"]], [5, 5]);
    for named in ["0.log:3: no HTTP request", "0.log:7: no client IP address", "0.log:8: no valid time"] {
        assert!(output.stderr.contains(named), "{output:?}");
    }
}

#[tokio::test]
async fn a_line_over_the_limit_is_skipped_and_those_around_it_are_read() {
    let log = at(&[0]) + &line("192.0.2.1", 1, &"/a".repeat(1 << 20)) + &at(&[2]) + "junk";
    let output = tool("report --json", "", &[log]).await;
    assert_eq!([&output.json()["requests"], &output.json()["skipped"]], [2, 2]);
    assert!(output.stderr.contains("0.log:2: longer than 1 MiB\n  0.log:4: "), "{output:?}");
}

#[tokio::test]
async fn logs_that_cannot_be_read_are_errors_that_name_the_cause() {
    let packed = gzip(&at(&[0, 1, 2]));
    for command in ["replay", "report"] {
        assert!(tool(command, ONE_IN_TEN, &["junk\n"]).await.failure().contains("0.log:1: no client IP address"));
        let joined = at(&[0, 1]).replace('\n', "\r");
        assert!(tool(command, ONE_IN_TEN, &[joined]).await.failure().contains("carriage return"));
        assert!(tool(command, ONE_IN_TEN, &[""]).await.failure().contains("no readable line"));
        assert!(tool(command, ONE_IN_TEN, &[&packed[..30]]).await.failure().contains("cannot read 0.log"));
        let absent = run(&mut penstock([command, "--limit", "1/s", "absent.log"])).await;
        assert!(absent.failure().contains("cannot read absent.log"));
    }
}

#[tokio::test]
async fn report_counts_exactly_over_many_blocks_and_files() {
    let log: String = (0..6000).map(|number| line(&format!("192.0.2.{}", number % 100 % 70), 0, "/")).collect();
    let logs = [log.clone().into_bytes(), [gzip(&log), gzip(&at(&[1]))].concat()];
    let expected = json!({"requests": 12001, "skipped": 0, "top": top(&[("192.0.2.1", 241), ("192.0.2.0", 240)])});
    assert_eq!(report("--top 2", &logs).await, expected);
}

#[tokio::test]
async fn report_reads_standard_input_from_since_up_to_until() {
    let folder = Folder::new();
    let input = File::open(folder.write("log", at(&[0, 1, 2, 3]))).unwrap();
    let flags = "report - --json --since 2030-05-17T10:00:01 --until 2030-05-17T12:00:03+02:00";
    assert_eq!(run(penstock(flags.split(' ')).stdin(input)).await.json()["requests"], 2);
}

#[tokio::test]
async fn terminal_escapes_and_newlines_stay_text_in_tables_and_json() {
    let log = at(&[0, 1]).replace("- - [", r"- a\x1B[2J\x0Ab\xC2\x9B [");
    for command in ["report --by user", "replay", "report --by user --json", "replay --json"] {
        let output = tool(command, "{name: r, key: user, limit: 1/hour}", &[&log]).await;
        assert!(output.success().contains(r"[2J\nb"), "{output:?}");
        assert!(!output.stdout.contains(['\u{1b}', '\u{9b}']), "{output:?}");
    }
}

#[tokio::test]
async fn replaying_the_gateways_own_log_gives_its_verdicts() {
    let rules = "rules:
      - {name: ip, limit: 12/hour}
      - {name: login, match: {path: /login}, limit: 2/hour, count_status: [401]}
      - {name: office, match: {ip: 192.0.2.0}, action: exempt}
      - {name: user, key: user, if_missing: skip, limit: 9/hour, algorithm: sliding_window_log}
      - {name: wall, match: {path: /admin, host: 127.0.0.1}, action: block}";
    let config = "{log: {access: access.log}, identity: {user: header.x-api-key}}";
    let gateway = Setup::new(rules).behind_proxy().config(config).start().await;
    for number in 0..90 {
        let call = gateway.get(["/", "/a", "/login", "/admin", "/b"][number % 5]).upstream_status(401);
        call.ip(format!("192.0.2.{}", number % 4)).header("x-api-key", format!("hush-{}", number % 3)).await;
        // Requests that arrive within one millisecond could be logged in either order.
        pause(1).await;
    }
    let log = gateway.access_log(90).await;
    let logged =
        |decisions: &[&str]| log.iter().filter(|line| decisions.iter().any(|d| line["decision"] == *d)).count();
    let mut command = penstock(["replay", "--json", "--config", "penstock.yaml", "access.log"]);
    let replayed = run(command.current_dir(gateway.folder.root())).await.json();

    assert!(logged(&["limited"]) > 10 && logged(&["blocked"]) > 10);
    assert_eq!(replayed["allowed"], logged(&["allowed", "exempt"]));
    assert_eq!(replayed["limited"], logged(&["limited"]));
    assert_eq!(replayed["blocked"], logged(&["blocked"]));
    let most_limited = &replayed["rules"][3]["top"][0]["key"];
    assert!(most_limited.is_string() && log.iter().any(|line| line["user"] == *most_limited), "{replayed}");
}

#[tokio::test]
async fn the_manuals_commands_run() {
    let folder = Folder::with("access.log", at(&[0; 101]));
    let commands: Vec<_> =
        include_str!("../../docs/changing-rules.md").lines().filter(|it| it.starts_with("penstock ")).collect();
    assert_eq!(commands.len(), 2);
    for command in commands {
        assert!(folder.penstock(command.split(' ').skip(1)).await.success().contains("192.0.2."), "{command}");
    }
}

#[tokio::test]
async fn a_field_that_only_some_logs_lack_is_named_with_the_log() {
    let logs = [at(&[0]), at(&[1]).replace(r#" "-" "curl""#, "")];
    let output = tool("replay", "{name: bots, key: header.user-agent, limit: 1/hour}", &logs).await;
    assert_eq!(output.stderr, "warning: rule bots needs what 1.log lacks: header.user-agent\n");
}

#[tokio::test]
async fn a_clock_of_whole_seconds_gets_a_warning_where_it_changes_the_result() {
    let precise = include_str!("../data/logs/envoy.log");
    for (limit, too_coarse) in [
        ("limit: 10/s, burst: 2", true),
        ("limit: 600/minute, burst: 2", true),
        ("limit: 10/s, algorithm: leaky_bucket, queue: 5", true),
        ("limit: 5/s, algorithm: sliding_window_log", true),
        ("limit: 5/500ms, algorithm: fixed_window", true),
        ("limit: 1/hour, overrides: [{when: {method: POST}, limit: 10/s}]", true),
        ("limit: 5/s, algorithm: fixed_window", false),
        ("limit: 100/minute", false),
    ] {
        let rule = format!("{{name: r, {limit}}}");
        let output = tool("replay", &rule, &[at(&[0, 0, 1])]).await;
        output.success();
        assert_eq!(output.stderr.contains("too coarse for rule r"), too_coarse, "{limit}");
        assert_eq!(tool("replay", &rule, &[precise]).await.stderr, "", "{limit}");
    }
}

#[tokio::test]
async fn blank_lines_and_comments_are_ignored_and_keep_the_line_numbers() {
    let log = format!("\n# a title\n{}\r\n \t\n{}{}junk\n\n", at(&[0]), "\n".repeat(100_000), at(&[1]));
    for command in ["replay --json", "report --json"] {
        let output = tool(command, ONE_IN_TEN, &[&log]).await;
        assert_eq!([&output.json()["requests"], &output.json()["skipped"]], [2, 1]);
        assert!(output.stderr.contains("0.log:100007: "), "{output:?}");
    }
}

#[tokio::test]
async fn too_many_distinct_keys_end_in_a_message_that_names_the_bound() {
    let log: String = (0..12_000).map(|number| line("192.0.2.1", 0, &format!("/page/{number:0100}"))).collect();
    let rule = "{name: r, key: path, limit: 1/hour}";
    for command in ["report --by path", "replay"] {
        let output = tool(&format!("{command} --max-memory 1"), rule, &[&log]).await;
        assert!(output.failure().contains("within 1 MiB; raise --max-memory"), "{output:?}");
    }
    assert_eq!(report("--max-memory 1", &[&log]).await["top"], top(&[("192.0.2.1", 12_000)]));
}

#[tokio::test]
async fn report_ranks_ranges() {
    let addresses = ["192.0.2.1", "192.0.2.200", "::ffff:192.0.2.3", "192.0.3.1", "2001:db8:0:1::1", "2001:db8:0:2::1"];
    let log = [addresses.map(|address| line(address, 0, "/")).concat()];
    let ranges = top(&[("192.0.2.0/24", 3), ("2001:db8::/48", 2), ("192.0.3.0/24", 1)]);
    assert_eq!(report("--by range", &log).await["top"], ranges);
    let wider = top(&[("192.0.0.0/16", 4), ("2001:db8:0:1::/64", 1)]);
    assert_eq!(report("--ipv4-prefix 16 --top 2", &log).await["top"], wider);
    assert_eq!(tool("report --by path --ipv4-prefix 16", "", &log).await.code, Some(2));
}
