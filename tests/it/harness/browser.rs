//! Headless Chromium, driven over WebDriver.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};

use rustix::process::{Pid, Signal, geteuid, kill_process_group};
use serde_json::{Value, json};

use super::{Client, Folder, Port, eventually};

pub struct Browser {
    driver: Child,
    client: Client,
    session: String,
    _held: (Port, Folder),
}

impl Browser {
    /// WebDriver's code for the Enter key.
    pub const ENTER: char = '\u{e007}';

    pub async fn open(url: &str) -> Self {
        let (port, home) = (Port::reserve(), Folder::new());
        let mut command = Command::new("chromedriver");
        command.arg(format!("--port={}", port.number)).env("TMPDIR", home.root());
        // A group of its own, so that the browser ends with it even when a test fails.
        let driver = command.process_group(0).stdout(Stdio::null()).spawn().expect("chromedriver is installed");
        let client = Client::new(([127, 0, 0, 1], port.number).into());
        let mut browser = Self { driver, client, session: "/session".to_owned(), _held: (port, home) };
        eventually("chromedriver listens", async || browser.client.get("/status").try_send().await.is_ok()).await;

        let mut flags: Vec<_> = "--headless --disable-gpu --disable-quic --no-first-run --disable-sync \
            --disable-background-networking --disable-component-update --window-size=1280,1000"
            .split_whitespace()
            .collect();
        flags.extend(geteuid().is_root().then_some("--no-sandbox"));
        let wanted = json!({"goog:chromeOptions": {"args": flags}, "goog:loggingPrefs": {"browser": "SEVERE"}});
        let started = browser.post("", json!({"capabilities": {"alwaysMatch": wanted}})).await;
        browser.session = format!("/session/{}", started["sessionId"].as_str().unwrap());
        browser.post("/url", json!({"url": url})).await;
        browser
    }

    async fn post(&self, command: &str, body: Value) -> Value {
        let reply = self.client.request("POST", &format!("{}{command}", self.session)).body(body.to_string()).await;
        assert_eq!(reply.status, 200, "{command} {body}: {}", reply.text());
        reply.json()["value"].take()
    }

    pub async fn evaluate(&self, expression: &str) -> Value {
        self.post("/execute/sync", json!({"script": format!("return {expression}"), "args": []})).await
    }

    /// Waits until a visible element that `selector` finds holds `text`.
    pub async fn sees(&self, selector: &str, text: &str) {
        let (all, wanted) = (json!(selector), json!(text));
        let shown = format!(
            "[...document.querySelectorAll({all})].some(e => e.checkVisibility() && e.innerText.includes({wanted}))"
        );
        eventually(&format!("{selector} shows {text:?}"), async || self.evaluate(&shown).await == true).await;
    }

    /// Moves the focus to an element, and presses keys there.
    pub async fn types(&self, selector: &str, keys: impl ToString) {
        self.evaluate(&format!("document.querySelector({}).focus()", json!(selector))).await;
        let press = |key| ["keyDown", "keyUp"].map(|action| json!({"type": action, "value": key}));
        let actions: Vec<_> = keys.to_string().chars().flat_map(press).collect();
        self.post("/actions", json!({"actions": [{"type": "key", "id": "keyboard", "actions": actions}]})).await;
    }

    /// What the console has shown as errors since the last call: exceptions, failed loads, breaches of policy.
    pub async fn errors(&self) -> Value {
        self.post("/se/log", json!({"type": "browser"})).await
    }
}

impl Drop for Browser {
    fn drop(&mut self) {
        kill_process_group(Pid::from_child(&self.driver), Signal::KILL).unwrap();
        self.driver.wait().unwrap();
    }
}
