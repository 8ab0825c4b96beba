//! The dashboard's files, built into the binary.

use super::answer::{self, AdminResponse};

macro_rules! files {
    ($($name:literal),+ $(,)?) => { &[$(($name, include_str!(concat!("dashboard/", $name)))),+] };
}

const FILES: &[(&str, &str)] = files![
    "actions/accounts.js",
    "actions/bans.js",
    "actions/limits.js",
    "api.js",
    "base.css",
    "csv.js",
    "dialog.js",
    "dom.js",
    "format.js",
    "health.js",
    "history.js",
    "icon.svg",
    "main.js",
    "parts/account.js",
    "parts/bans.js",
    "parts/chart.js",
    "parts/counters.js",
    "parts/fleet.js",
    "parts/layout.js",
    "parts/links.js",
    "parts/ranking.js",
    "parts/refusals.js",
    "parts/rules.js",
    "parts/verdict.js",
    "patch.js",
    "route.js",
    "scroll.js",
    "search.js",
    "sign-in.js",
    "views.css",
    "views/accounts.js",
    "views/bans.js",
    "views/client.js",
    "views/gateways.js",
    "views/overrides.js",
    "views/overview.js",
    "views/rule.js",
    "views/rules.js",
    "views/spending.js",
    "views/try.js",
    "views/upstreams.js",
];

pub fn find(path: &str) -> Option<AdminResponse> {
    if path == "/" {
        return Some(answer::with_type("text/html; charset=utf-8", include_str!("dashboard/index.html")));
    }
    let &(name, body) = FILES.iter().find(|(name, _)| path.strip_prefix("/assets/") == Some(name))?;
    let content_type = match name.rsplit('.').next() {
        Some("css") => "text/css; charset=utf-8",
        Some("svg") => "image/svg+xml",
        _ => "text/javascript; charset=utf-8",
    };
    Some(answer::with_type(content_type, body))
}
