//! The dashboard, in a real browser.

mod accounts;
mod actions;
mod client;
mod fleet;
mod health;
mod lists;
mod spending;
mod views;

use crate::harness::{Browser, Call, Gateway, Setup, Store};

const PLANS: &str = "rules:
  - name: quota
    key: account
    if_missing: skip
    limit: 2/hour
    overrides: [{when: {account.plan: pro}, limit: 50/hour}]";

const ACCOUNTS: &str = "key,account,plan\nsk-acme-secret,acme,free\nsk-globex-secret,globex,pro\n";

fn with_accounts(store: Store, rules: &str) -> Setup {
    let accounts = "identity: {accounts: {key: header.x-api-key, file: accounts.csv, unknown: anonymous}}";
    store.setup(rules).config(accounts).file("accounts.csv", ACCOUNTS)
}

fn as_account(gateway: &Gateway, account: &str) -> Call {
    gateway.get("/").header("x-api-key", format!("sk-{account}-secret"))
}

/// `view` is what follows `#/` in the address.
fn url(gateway: &Gateway, view: &str) -> String {
    format!("http://{}/#/{view}", gateway.admin.address)
}

async fn open(gateway: &Gateway, view: &str) -> Browser {
    Browser::open(&url(gateway, view)).await
}

impl Browser {
    async fn searches(&self, text: &str) {
        self.evaluate("document.querySelector('#search-text').value = ''").await;
        self.types("#search-text", format!("{text}{}", Self::ENTER)).await;
    }

    async fn confirms(&self, outcome: &str) {
        self.clicks("#confirm", "").await;
        self.sees("#outcome", outcome).await;
    }

    async fn fits_its_screen(&self) {
        // A short page is narrower than its screen, by the room that it keeps for a scrollbar.
        let overflow = "Math.max(0, document.documentElement.scrollWidth - document.documentElement.clientWidth)";
        assert_eq!(self.evaluate(overflow).await, 0, "{}", self.evaluate("location.hash").await);
    }

    async fn fills(&self, selector: &str, value: &str) {
        self.sees(selector, "").await;
        let event = "it.dispatchEvent(new Event('input'))";
        self.evaluate(&format!("(it => (it.value = {value:?}, {event}))(document.querySelector({selector:?}))")).await;
    }

    async fn text_of(&self, selector: &str) -> String {
        self.sees(selector, "").await;
        self.evaluate(&format!("document.querySelector({selector:?}).textContent")).await.as_str().unwrap().to_owned()
    }

    /// Holds back the answers to calls whose body has `text`, until `window.release()`.
    async fn delays_calls_about(&self, text: &str) {
        self.evaluate(&format!(
            "(real => {{
                const released = new Promise(resolve => window.release = resolve);
                window.fetch = async (url, options) => {{
                    const response = await real(url, options);
                    if (!options.body?.includes('{text}')) return response;
                    const body = await response.json();
                    window.isHeld = true;
                    await released;
                    setTimeout(() => window.isDelivered = true);
                    return {{ok: true, status: 200, json: () => body}};
                }};
            }})(window.fetch)"
        ))
        .await;
    }

    async fn has_no_errors(&self) {
        assert_eq!(self.errors().await, serde_json::json!([]));
    }
}
