//! The changes that can be made from the page.

use super::{PLANS, as_account, open, url, with_accounts};
use crate::harness::{Browser, Setup, Store, eventually};

#[tokio::test]
async fn on_a_phone_credits_and_bans_ask_first_say_what_they_did_and_are_logged() {
    let gateway = with_accounts(Store::Redis, PLANS).start().await;
    let browser = open(&gateway, "client?field=account&value=acme").await;
    browser.narrows_to(390).await;
    let acme = as_account(&gateway, "acme");
    assert_eq!(acme.clone().passes(3).await, 2);
    browser.sees("#verdict", "Refused by quota").await;
    browser.sees("#limits", "all gateways").await;

    browser.clicks("button", "Reset").await;
    browser.presses(Browser::ESCAPE).await;
    browser.clicks("button", "Ban this client").await;
    browser.clicks("dialog button", "Cancel").await;
    assert_eq!(acme.clone().await.status, 429);

    browser.clicks("button", "Add credits").await;
    browser.presses(format!("0{}", Browser::ENTER)).await;
    browser.sees("dialog", "Write an amount other than 0").await;
    browser.evaluate("document.querySelector('[name=amount]').value = 25").await;
    browser.confirms("Added 25 credits. acme has 25 credits under quota.").await;
    browser.sees("#limits", "25 credits").await;
    eventually("the credits are spent", async || acme.clone().await.status == 200).await;

    browser.clicks("button", "Ban this client").await;
    browser.types("[name=reason]", "<b>chargeback").await;
    browser.confirms("Banned acme for 60 min.").await;
    browser.sees("#verdict", "banned by hand").await;
    browser.sees("#bans", "<b>chargeback").await;
    browser.fits_its_screen().await;
    assert_eq!(acme.clone().await.status, 403);

    browser.clicks("#bans button", "Lift ban").await;
    browser.confirms("Lifted the ban on acme.").await;
    assert_eq!(acme.await.status, 200);
    for line in ["credits were changed", "a client was banned", "a ban was lifted"] {
        gateway.process.logged(line).await;
    }
    assert!(!gateway.process.log().contains("was reset"));
}

#[tokio::test]
async fn the_list_of_bans_links_makes_and_lifts_both_kinds() {
    let gateway = Setup::new("rules: [{name: strict, limit: 1/hour, ban: 1h}]").behind_proxy().start().await;
    let browser = open(&gateway, "bans").await;
    let scraper = gateway.get("/").ip("192.0.2.7");
    assert_eq!(scraper.clone().passes(2).await, 1);
    browser.sees("#by-rules", "Went over strict").await;

    browser.clicks("button", "Ban a client").await;
    browser.types("[name=value]", format!("198.51.100.0/24{}", Browser::ENTER)).await;
    browser.sees("#outcome", "Banned 198.51.100.0/24").await;
    assert_eq!(gateway.get("/").ip("198.51.100.9").await.status, 403);
    browser.clicks("#by-hand a", "198.51.100.0/24").await;
    browser.sees("#verdict", "banned by hand").await;
    browser.sees("#refusals", "198.51.100.9").await;

    browser.goes_back().await;
    browser.clicks("#by-rules a", "192.0.2.7").await;
    browser.sees("#verdict", "is banned for").await;
    browser.goes_back().await;
    browser.clicks("#by-rules button", "Lift ban").await;
    browser.confirms("Lifted the ban on 192.0.2.7.").await;
    browser.sees("#by-rules", "Nobody is banned").await;
    assert_eq!(scraper.await.status, 200);
    browser.has_no_errors().await;
}

#[tokio::test]
async fn a_user_who_is_a_secret_is_banned_by_the_key_that_was_searched_for() {
    let setup = Setup::new("rules: [{name: keyed, key: user, limit: 9/hour}]");
    let gateway = setup.config("identity: {user: header.authorization}").start().await;
    let browser = open(&gateway, "").await;
    let caller = gateway.get("/").header("authorization", "Bearer hush-hush");
    caller.clone().await;
    browser.searches("hush-hush").await;
    browser.clicks("button", "Ban this client").await;
    browser.confirms("Banned sha256:").await;
    assert_eq!(caller.clone().await.status, 403);

    browser.reloads().await;
    browser.clicks("#bans button", "Lift ban").await;
    browser.confirms("Lifted").await;
    assert_eq!(caller.await.status, 200);
    browser.clicks("button", "Ban this client").await;
    browser.sees("dialog", "which this page does not have").await;
    assert!(!gateway.process.log().contains("hush"));
}

#[tokio::test]
async fn a_reset_reaches_a_counter_whose_window_comes_from_the_account() {
    let rules = "rules: [{name: contract, key: account, limit: 9/hour, limit_from: account.limit}]";
    let setup =
        with_accounts(Store::Memory, rules).file("accounts.csv", "key,account,limit\nsk-acme-secret,acme,2/2d\n");
    let gateway = setup.start().await;
    let browser = open(&gateway, "client?field=account&value=acme").await;
    assert_eq!(as_account(&gateway, "acme").passes(3).await, 2);
    browser.sees("#limits", "2 of 2 used").await;
    browser.clicks("button", "Reset").await;
    browser.confirms("Reset acme under contract.").await;
    assert_eq!(as_account(&gateway, "acme").passes(3).await, 2);
}

#[tokio::test]
async fn a_token_that_only_reads_can_search_and_try_but_is_offered_no_change() {
    let setup = Setup::new("rules: [{name: per-ip, limit: 2/hour}]").env("PENSTOCK_ADMIN_READ_TOKEN", "look");
    let gateway = setup.env("PENSTOCK_ADMIN_TOKEN", "touch").start().await;
    let browser = open(&gateway, "").await;
    browser.types("#token", format!("look{}", Browser::ENTER)).await;
    browser.sees("#health", "Read only").await;
    browser.searches("192.0.2.7").await;
    browser.sees("#limits", "0 of 2 used").await;
    browser.misses("main button", "").await;
    browser.visits(&url(&gateway, "try")).await;
    browser.clicks("button", "Explain").await;
    browser.sees("#explanation", "Passes now").await;
    browser.clicks("button", "Sign out").await;
    browser.sees("#sign-in", "needs its admin token").await;
}
