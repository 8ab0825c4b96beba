//! Commands that need no server, run on files.

use super::{Folder, Output, penstock, run};

impl Folder {
    pub fn with(name: &str, contents: impl AsRef<[u8]>) -> Self {
        let folder = Self::new();
        folder.write(name, contents);
        folder
    }

    /// Runs `penstock` here, to its end.
    pub async fn penstock<'a>(&self, arguments: impl IntoIterator<Item = &'a str>) -> Output {
        run(penstock(arguments).current_dir(self.root())).await
    }
}

/// `check --json` on one rule file, `rules.yaml`.
pub async fn check_rules(contents: impl AsRef<[u8]>) -> Output {
    Folder::with("rules.yaml", contents).penstock(["check", "--json", "--rules", "rules.yaml"]).await
}

/// `check` on one configuration, `penstock.yaml`.
pub async fn check_config(contents: impl AsRef<[u8]>) -> Output {
    Folder::with("penstock.yaml", contents).penstock(["check", "--config", "penstock.yaml"]).await
}

#[track_caller]
pub fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in:\n{text}");
    }
}
