//! Accounts, their keys and their ledgers.

use super::{PLANS, open, url, with_accounts};
use crate::harness::{Browser, Setup, Store};

#[tokio::test]
async fn an_account_is_made_given_a_key_edited_and_cut_off_from_a_phone() {
    let gateway = Setup::new(PLANS).config("identity: {accounts: {key: header.x-api-key}}").start().await;
    let browser = open(&gateway, "accounts").await;
    browser.narrows_to(320).await;
    for (name, parent) in [("team", ""), ("Ann & Co/1", "team")] {
        browser.clicks("nav a", "Accounts").await;
        browser.clicks("button", "Make an account").await;
        browser.fills("[name=parent]", parent).await;
        browser.types("[name=name]", format!("{name}{}", Browser::ENTER)).await;
        browser.sees("h1", name).await;
    }
    browser.clicks("nav a", "Accounts").await;
    browser.clicks("button", "Make an account").await;
    browser.types("[name=name]", format!("team{}", Browser::ENTER)).await;
    browser.sees("dialog", "An account has that name already.").await;
    browser.presses(Browser::ESCAPE).await;
    browser.clicks("a", "Ann & Co/1").await;
    browser.sees("h1", "Ann & Co/1").await;
    let limit_of =
        async |key: &str| gateway.get("/").header("x-api-key", key).await.headers.get("x-ratelimit-limit").cloned();
    browser.clicks("button", "Make a key").await;
    browser.types("[name=expires]", format!("soon{}", Browser::ENTER)).await;
    browser.sees("dialog", "Write a length of time").await;
    browser.fills("[name=expires]", "30d").await;
    browser.clicks("#confirm", "").await;
    let first = browser.text_of("#secret").await;
    browser.presses(Browser::ESCAPE).await;
    assert_eq!(limit_of(&first).await.unwrap(), "2");

    browser.clicks("button", "Edit").await;
    browser.fills("[name=fields]", "plan: pro").await;
    browser.confirms("Saved Ann & Co/1.").await;
    browser.clicks("button", "Rotate").await;
    browser.fills("[name=grace]", "0s").await;
    browser.clicks("#confirm", "").await;
    let second = browser.text_of("#secret").await;
    browser.clicks("#confirm", "copied").await;
    assert_eq!([limit_of(&first).await, limit_of(&second).await], [None, Some(50.into())]);
    browser.finds(&format!("!document.documentElement.outerHTML.includes('{second}')")).await;

    for (amount, outcome) in
        [("1000", "Added 1,000 credits."), ("-5000", "Took back 1,000 credits, which was all there was.")]
    {
        browser.clicks("button", "Add credits").await;
        browser.fills("[name=amount]", amount).await;
        browser.confirms(outcome).await;
    }
    browser.sees("[id^=ledger]", "Taken back").await;
    browser.sees("#daily", "2 requests").await;
    browser.fits_its_screen().await;
    browser.clicks("button", "Revoke").await;
    browser.confirms("Revoked").await;
    assert_eq!(limit_of(&second).await, None);
    browser.sees("#verdict", "It has no key that works").await;

    browser.clicks("#team a", "team").await;
    browser.sees("#team", "Ann & Co/1").await;
    browser.clicks("nav a", "Accounts").await;
    browser.types("#account-filter", "ann").await;
    browser.finds("document.querySelectorAll('#accounts tbody tr').length === 1").await;
    browser.clicks("button", "Make an account").await;
    browser.types("[name=name]", format!("team{}", Browser::ENTER)).await;
    browser.sees("dialog", "has that name already").await;
}

#[tokio::test]
async fn an_account_with_a_free_and_a_pro_key_is_told_key_by_key() {
    let rules =
        "rules: [{name: quota, key: account, limit: 2/hour, overrides: [{when: {account.plan: pro}, limit: 50/hour}]}]";
    let accounts = "key,account,plan\nsk-free,acme,free\nsk-pro,acme,pro\n";
    let gateway = with_accounts(Store::Memory, rules).file("accounts.csv", accounts).start().await;
    assert_eq!(gateway.get("/").header("x-api-key", "sk-pro").passes(5).await, 5);
    let browser = open(&gateway, "").await;
    browser.searches("sk-pro").await;
    browser.sees("#verdict", "Not being refused").await;
    browser.reloads().await;
    browser.sees("#verdict", "Some of its keys are refused by quota").await;
    browser.searches("sk-free").await;
    browser.sees("#verdict .bad", "Refused by quota").await;
}

#[tokio::test]
async fn a_ban_leads_from_a_key_to_its_account_and_says_what_it_cuts_short_or_leaves() {
    let rules = "rules: [{name: strict, key: account, limit: 1/hour, ban: 1h}]";
    let gateway = with_accounts(Store::Memory, rules).start().await;
    assert_eq!(super::as_account(&gateway, "acme").passes(2).await, 1);
    let browser = open(&gateway, "bans").await;
    let ban = async |value: &str, seconds: &str| {
        browser.visits(&url(&gateway, "bans")).await;
        browser.clicks("button", "Ban a client").await;
        browser.fills("[name=field]", "account").await;
        browser.fills("[name=for]", seconds).await;
        browser.types("[name=value]", format!("{value}{}", Browser::ENTER)).await;
    };
    ban("sk-acme-secrte", "3600").await;
    browser.sees("dialog", "No account has that name or that key").await;
    browser.presses(Browser::ESCAPE).await;
    ban("sk-acme-secret", "2592000").await;
    browser.sees("#outcome", "Banned acme for 30").await;
    ban("acme", "900").await;
    browser.sees("dialog", "Press Ban again to cut that to 15").await;
    browser.confirms("That replaces a ban with 30").await;
    browser.clicks("#by-hand button", "Lift ban").await;
    browser.confirms("Another still refuses it").await;
    assert!(!gateway.process.log().contains("sk-acme") && !browser.text_of("body").await.contains("sk-acme"));
}

#[tokio::test]
async fn a_member_is_refused_by_its_teams_counter_whether_or_not_it_has_called() {
    let rules = "rules: [{name: team, match: {path: /api/*}, key: account.parent, if_missing: skip, limit: 1/month}]";
    let accounts = "key,account,parent\nsk-t,sales,\nsk-a,caller,sales\nsk-b,sibling,sales\n";
    let gateway = with_accounts(Store::Memory, rules).file("accounts.csv", accounts).start().await;
    assert_eq!(gateway.get("/api/x").header("x-api-key", "sk-a").passes(2).await, 1);
    let browser = open(&gateway, "").await;
    for member in ["caller", "sibling"] {
        browser.searches(member).await;
        browser.sees("h1", member).await;
        browser.sees("#verdict", "Refused by team").await;
    }
}
