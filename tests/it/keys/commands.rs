//! `penstock keys` and `penstock accounts`.

use serde_json::{Value, json};

use super::{KEPT, PLANS, Place, in_every_place, send};
use crate::harness::{Folder, Gateway, Output, Setup, Upstream, assert_mentions, eventually, penstock, run};

in_every_place!(
    a_file_goes_in_and_out_and_in_again_with_no_change_in_who_gets_what,
    version_2_of_the_books_opens_whole
);

#[tokio::test]
async fn the_manuals_three_commands_give_a_key_that_passes() {
    let (manual, folder, upstream) = (include_str!("../../../docs/accounts.md"), Folder::new(), Upstream::echo());
    let commands = manual.split("```sh\n").nth(1).unwrap().lines().take_while(|line| *line != "```");
    let [configure, create, serve] = commands.collect::<Vec<_>>()[..] else { panic!("there are not three") };
    run(std::process::Command::new("sh").args(["-c", configure]).current_dir(folder.root())).await.success();
    let key = folder.penstock(create.split(' ').skip(1)).await.success().trim().to_owned();
    let serve = serve.replace("http://127.0.0.1:3000", &upstream.url()) + " --listen 127.0.0.1:0 --admin 127.0.0.1:0";
    let gateway = Gateway::spawn(&mut penstock(serve.split(' ').skip(1)), folder).await;

    let status = async |key: &str| gateway.get("/").header("x-api-key", key).await.status;
    assert_eq!(
        (status(&key).await, status("made-up").await, status(&key.replace("pstk_", "pstk_0")).await),
        (200, 401, 401)
    );
    let while_running = gateway.folder.penstock(["keys", "create", "bob", "--expires", "30d", "--name", "ci"]).await;
    assert_eq!(status(while_running.success().trim()).await, 200);

    let header = format!("x-api-key: {key}");
    let explained =
        gateway.folder.penstock(["explain", "--config", "penstock.yaml", "--json", "-H", &header, "/"]).await;
    assert_mentions(explained.success(), &["acme"]);
}

const FILE: &str = "Key;Account;Plan;Monthly limit;Parent;Note;Key expires
k-acme-1;acme;pro;;;=1+1;
k-acme-2;acme;free;;team;;
k-acme-3;acme;;7;;\"two
lines; \"\"quoted\"\"\";2999-01-01
k-acme-3;acme;pro;;;;
k-old;acme;pro;;;;2001-01-01
;team;;;;-5;
k-ann;@ann;free;;team;'+1;never
k-bob;bob;free;;no such row;;
";

const KEYS: [&str; 7] = ["k-acme-1", "k-acme-2", "k-acme-3", "k-old", "k-ann", "k-bob", "made-up"];

/// The account and the limit that each key has, and what its parent's note is.
async fn who_gets_what(gateway: &Gateway) -> Vec<Value> {
    let mut all = Vec::new();
    for key in KEYS {
        let mut client = gateway.admin.get(&format!("/api/client?field=key&value={key}")).await.json();
        client["account"]["fields"].as_object_mut().map(|fields| fields.remove("key_expires"));
        let reply = gateway.get("/").header("x-api-key", key).await;
        let of_parent = (reply.status == 200).then(|| gateway.upstream().last().headers.contains_key("x-note"));
        all.push(json!([client["account"], client["rules"][0]["limit"], reply.status, of_parent]));
    }
    all
}

fn with_note(setup: Setup) -> Setup {
    let upstream = Upstream::echo();
    let copies = format!(
        "upstreams: [{{name: api, servers: ['{}'], set_headers: {{x-note: {{from: account.parent.note}}}}}}]",
        upstream.url()
    );
    setup.upstream(&upstream).config(&copies)
}

async fn command(place: &Place, gateway: &Gateway, arguments: &str) -> Output {
    let database = place.0.as_ref().map(|database| format!("--database={}", database.url()));
    gateway.folder.penstock(arguments.split(' ').chain(["--config", "penstock.yaml"]).chain(database.as_deref())).await
}

async fn a_file_goes_in_and_out_and_in_again_with_no_change_in_who_gets_what(place: Place) {
    let rules = PLANS.replace("2/month", "200/month");
    let from_file = async |csv: &str| {
        let setup = with_note(Setup::new(&rules)).config(KEPT).config("identity: {accounts: {file: a.csv}}");
        who_gets_what(&setup.file("a.csv", csv).start().await).await
    };
    let expected = from_file(FILE).await;
    assert_eq!(Vec::from_iter(expected.iter().map(|it| &it[2])), [200, 200, 200, 401, 200, 200, 401]);

    let fleet = place.start(with_note(place.setup(&rules)).file("a.csv", FILE)).await;
    let imported = command(&place, &fleet[0], "accounts import a.csv").await;
    assert_mentions(imported.success(), &["6 keys of 4 accounts"]);
    assert_mentions(&imported.stderr, &["a.csv:3", "the key's own"]);
    assert_mentions(&command(&place, &fleet[0], "accounts export out.json").await.stderr, &["an export is CSV"]);
    assert_eq!(who_gets_what(fleet.turn(1)).await, expected);
    let exported = command(&place, &fleet[0], "accounts export").await.success().to_owned();
    assert!(!exported.contains("k-acme"), "{exported}");
    let mut cells = csv::Reader::from_reader(exported.as_bytes()).into_records().map(Result::unwrap);
    assert!(cells.all(|row| row.iter().all(|cell| !cell.starts_with(['=', '+', '-', '@']))), "{exported}");
    assert_eq!(from_file(&exported).await, expected);

    let afresh = with_note(Setup::new(&rules)).config(KEPT).file("a.csv", &exported).start().await;
    command(&Place(None), &afresh, "accounts import a.csv").await.success();
    assert_eq!(who_gets_what(&afresh).await, expected);
    assert_eq!(command(&Place(None), &afresh, "accounts export").await.success(), exported);
}

#[tokio::test]
async fn an_import_changes_nothing_if_it_fails_and_brings_no_revoked_key_back() {
    let gateway = Setup::new(PLANS).config(KEPT).start().await;
    let import = async |csv: &str, flag: &str| {
        gateway.folder.write("a.csv", format!("key,account,monthly_limit\n{csv}"));
        command(&Place(None), &gateway, &format!("accounts import a.csv{flag}")).await
    };
    let status = async |key: &str| gateway.get("/").header("x-api-key", key).await.status;
    import("k-ann,ann,", "").await.success();
    for (row, cause) in [("k-ann,bob,", "another account"), ("k-cat,cat,lots", "can't use"), (",cat,", "no key")] {
        assert_mentions(import(&format!("k-new,new,\n{row}"), "").await.failure(), &["a.csv:3", cause]);
    }
    assert_eq!((status("k-ann").await, status("k-new").await), (200, 401));

    send(&gateway, "DELETE", "/api/accounts/ann", Value::Null).await;
    assert_mentions(&import("k-ann,ann,", "").await.stderr, &["1 key", "--restore-revoked"]);
    assert_eq!(status("k-ann").await, 401);
    import("k-ann,ann,", " --restore-revoked").await.success();
    eventually("the key is back", async || status("k-ann").await == 200).await;
}

#[tokio::test]
async fn more_accounts_than_a_page_come_through() {
    let rows = String::from_iter((0..6_000).map(|number| format!("k-{number},c-{}\n", number / 2)));
    let gateway = Setup::new("rules: []").config(KEPT).file("a.csv", format!("key,account\n{rows}")).start().await;
    command(&Place(None), &gateway, "accounts import a.csv").await.success();
    assert_eq!(command(&Place(None), &gateway, "accounts export").await.success().lines().count(), 6_001);
    assert_eq!(gateway.restart().await.metric("penstock_accounts_keys").await, 6_000.0);
}

#[tokio::test]
async fn a_set_up_with_no_place_for_the_accounts_says_so() {
    let folder = Folder::with("penstock.yaml", KEPT);
    folder.write("file.yaml", "identity: {accounts: {key: header.k, file: a.csv}}");
    for (arguments, cause) in [
        ("check --config penstock.yaml --redis redis://127.0.0.1", "--database"),
        ("check --config penstock.yaml --data none", "data is none"),
        ("keys create acme --redis redis://127.0.0.1", "--database"),
        ("keys create acme --config file.yaml", "would not know the key"),
        ("accounts export", "no books at"),
    ] {
        assert_mentions(folder.penstock(arguments.split(' ')).await.failure(), &[cause]);
    }
    assert!(!folder.path("penstock-data").exists());
}

/// The binary wrote the fixture, and served `ann` five times under a limit of 2, with 10 credits.
async fn version_2_of_the_books_opens_whole(place: Place) {
    let data = Folder::new();
    let fixture = data.write("books.db", include_bytes!("../../data/books/books-2.db"));
    if let Some(database) = &place.0 {
        data.penstock(["books", "copy", &format!("sqlite:{}", fixture.display()), &database.url()]).await.success();
    }
    let gateway = place.setup(PLANS).data(&data).start().await;
    let client = gateway.admin.get("/api/client?field=key&value=k-ann").await.json();
    assert_eq!(client["account"], json!({"id": "ann", "fields": {"parent": "team", "plan": "free"}}));
    assert_eq!(client["rules"][0]["credits"], 7);
    assert_eq!(gateway.get("/").header("x-api-key", "k-revoked").await.status, 401);
    let row = gateway.admin.get("/api/history?by=account,parent").await.json()["rows"][0].take();
    assert_eq!([&row["parent"], &row["requests"], &row["credits"]["monthly"]], [&json!("team"), &json!(5), &json!(3)]);
}
