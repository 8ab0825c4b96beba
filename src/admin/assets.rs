//! The dashboard's files, built into the binary.

use super::answer::{self, Answer};

const SCRIPT: &str = "text/javascript; charset=utf-8";

pub fn find(path: &str) -> Option<Answer> {
    let (content_type, body) = match path {
        "/" => ("text/html; charset=utf-8", include_str!("dashboard/index.html")),
        "/assets/style.css" => ("text/css; charset=utf-8", include_str!("dashboard/style.css")),
        "/assets/icon.svg" => ("image/svg+xml", include_str!("dashboard/icon.svg")),
        "/assets/api.js" => (SCRIPT, include_str!("dashboard/api.js")),
        "/assets/chart.js" => (SCRIPT, include_str!("dashboard/chart.js")),
        "/assets/dom.js" => (SCRIPT, include_str!("dashboard/dom.js")),
        "/assets/lookup.js" => (SCRIPT, include_str!("dashboard/lookup.js")),
        "/assets/main.js" => (SCRIPT, include_str!("dashboard/main.js")),
        "/assets/rules.js" => (SCRIPT, include_str!("dashboard/rules.js")),
        "/assets/talkers.js" => (SCRIPT, include_str!("dashboard/talkers.js")),
        _ => return None,
    };
    Some(answer::with_type(content_type, body))
}
