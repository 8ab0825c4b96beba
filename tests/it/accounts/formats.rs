//! Files as people and programs really save them give the clean file's result, or a message with line and cause.

use super::sha256;
use crate::harness::{Output, Setup, assert_mentions};

const RULES: &str = "rules:
  - name: m
    key: [account, account.plan]
    limit: 5/month
    limit_from: account.monthly_limit
    resets_on: account.billing_day";

/// `explain` for the key `k2`, with this file.
async fn explain(name: &str, contents: impl AsRef<[u8]>) -> Output {
    let config = format!("identity: {{accounts: {{key: header.x-api-key, file: {name}}}}}");
    let folder = Setup::new(RULES).config(&config).file(name, contents).folder();
    folder.penstock(["explain", "--config", "penstock.yaml", "--json", "-H", "x-api-key: k2", "/"]).await
}

async fn assert_reads_clean(name: &str, contents: impl AsRef<[u8]>) {
    let rule = &explain(name, &contents).await.json()["rules"][0];
    let found = (rule["key"].as_str(), rule["capacity"].as_u64());
    assert_eq!(found, (Some("acme pro"), Some(1_000_000)), "{}", String::from_utf8_lossy(contents.as_ref()));
}

#[tokio::test]
async fn tables_are_read_however_they_were_exported() {
    let clean = "key,account,plan,monthly_limit\nk1,ann,free,\nk2,acme,pro,1000000\n";
    for text in [
        clean.to_owned(),
        clean.trim_end().to_owned(),
        clean.replace(',', ";"),
        clean.replace(',', "\t"),
        clean.replace('\n', "\r\n"),
        clean.replace('\n', "\r"),
        clean.replace(',', " ,\u{a0}"),
        clean.replace('\n', ",,\n,,,,,\n\n"),
        clean.replace("free,", "free"),
        clean.replace("acme,pro", "\"acme\", \"pro\""),
        clean.replace("key,account,plan,monthly_limit", "KEY,Account,PLAN,Monthly  Limit"),
        format!("\u{feff}{clean}"),
        format!("sep=,\nCustomers, by key; December\n,,,\n{clean}"),
        format!("{clean}{clean}"),
        format!("Notes,plan,key_sha256,key,account,monthly_limit\n\"a,\nb\",pro,{},,acme,1000000\n", sha256("k2")),
    ] {
        assert_reads_clean("accounts.csv", text).await;
    }
    let utf16 = format!("\u{feff}{}", clean.replace(',', "\t"));
    assert_reads_clean("accounts.tsv", utf16.encode_utf16().flat_map(u16::to_le_bytes).collect::<Vec<_>>()).await;
}

#[tokio::test]
async fn a_limit_is_read_however_a_spreadsheet_spells_it() {
    for limit in [
        "1,000,000",
        "1.000.000",
        "1 000 000",
        "1\u{202f}000\u{202f}000",
        "1'000'000",
        "1_000_000",
        "1e6",
        "1.00E+06",
        "1,00E+06",
        "1000000.0",
        "1,000,000.00",
        "1.000.000,00",
        "1,000,000 / Month",
        "1000000 per month",
    ] {
        assert_reads_clean("accounts.csv", format!("key;account;plan;monthly_limit\nk2;acme;pro;{limit}\n")).await;
    }
}

#[tokio::test]
async fn json_and_yaml_hold_a_list_of_rows() {
    let row = r#"{"Key": "k2", "account": "acme", "plan": "pro", "Monthly Limit": 1e6, "tags": ["a", {"b": []}]}"#;
    let other = r#"{"key": "k1", "account": 7, "plan": null, "owner": {"name": "Ann", "active": true}}"#;
    for text in [
        format!("[{other}, {row}]"),
        format!("\u{feff}{{\"version\": 1, \"accounts\": [{other},\r\n{row}], \"more\": {{\"key\": 1}}}}"),
    ] {
        assert_reads_clean("accounts.json", &text).await;
        assert_reads_clean("accounts.yaml", &text).await;
    }
    assert_reads_clean("accounts.jsonl", format!("{other}\n\n{row}\n")).await;
    assert_reads_clean("accounts.jsonl", row.replace("tags", "accounts")).await;
    let block = "# Customers\naccounts:\n- key: k2\n  account: acme\n  plan: pro\n  billing_day: ~\n  monthly_limit: 1,000,000\n";
    assert_reads_clean("accounts.YML", block).await;
}

#[tokio::test]
async fn a_fault_is_named_with_its_line_and_without_a_key() {
    let csv =
        |row: &str| format!("Title\r\n\r\nkey,account,plan,monthly_limit,billing_day\r\nsecret-1,ann\r\n\r\n{row}\r\n");
    let deep = format!("[{{\"key\": \"secret-1\",\n\"a\": {}", "[".repeat(100));
    for (name, text, parts) in [
        ("a.csv", csv("secret-1,bob"), ["a.csv:6:", "line 4 and line 6"]),
        ("a.csv", csv("secret-2,"), ["a.csv:6:", "no account"]),
        ("a.csv", csv(",bob"), ["a.csv:6:", "no key"]),
        ("a.csv", csv("secret-2,bob,pro,1,000,"), ["a.csv:6:", "6 cells, and the header has 5"]),
        ("a.csv", csv("secret-2,bob,\"pro\r\nsecret-3,eve"), ["a.csv:6:", "never closed"]),
        ("a.csv", csv("secret-2,bob,pro,lots"), ["a.csv:6:", "\"lots\" in the column \"monthly_limit\""]),
        ("a.csv", csv("secret-2,bob,pro,1.000"), ["a.csv:6:", "thousands or start decimals"]),
        ("a.csv", csv("secret-2,bob,pro,2.5"), ["a.csv:6:", "a whole number"]),
        ("a.csv", csv("secret-2,bob,pro,-1"), ["a.csv:6:", "a whole number"]),
        ("a.csv", csv("secret-2,bob,pro,1e13"), ["a.csv:6:", "the most is"]),
        ("a.csv", csv("secret-2,bob,pro,,32"), ["a.csv:6:", "from 1 to 31"]),
        ("a.csv", "key_sha256,account\nsecret-1,ann\n".into(), ["a.csv:2:", "64 hexadecimal digits"]),
        ("a.csv", "key,account,Plan,plan\n".into(), ["a.csv:1:", "\"plan\" twice"]),
        ("a.csv", "secret-1,ann\n".into(), ["a.csv:1:", "no header"]),
        ("a.csv", String::new(), ["a.csv:", "the file is empty"]),
        ("a.xlsx", String::new(), ["a.xlsx:", "export it as CSV"]),
        (
            "a.json",
            "[\n{\"key\": \"secret-1\", \"account\": \"ann\"},\n{\"key\": \"secret-2".into(),
            ["a.json:3:", "invalid JSON"],
        ),
        ("a.json", "[\n\"secret-1\"]".into(), ["a.json:2:", "expected a list of rows"]),
        ("a.json", deep, ["a.json:2:", "levels of nesting"]),
        (
            "a.yaml",
            "- {key: secret-1, account: a}\n- {key: secret-1, account: b}\n".into(),
            ["a.yaml:2:", "line 1 and"],
        ),
        ("a.yaml", "- account: a\n  key: [secret-1, secret-2]\n".into(), ["a.yaml:2:", "not a list"]),
        ("a.yaml", "- key: secret-1\n  account: a\n  key: secret-2\n".into(), ["a.yaml:3:", "given twice"]),
    ] {
        let output = explain(name, &text).await;
        assert_mentions(output.failure(), &parts);
        assert!(!output.stderr.contains("secret-"), "{}", output.stderr);
    }
    assert_mentions(explain("a.csv", b"key,account\nk,M\xfcller\n").await.failure(), &["a.csv:2:", "UTF-8"]);
    assert_mentions(explain("a.yaml", b"- key: k\n  account: M\xfcller\n").await.failure(), &["a.yaml:2:", "UTF-8"]);
}
