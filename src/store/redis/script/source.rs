//! The script's text. Redis has no `require`, so each file is put in the place that requires it.

use std::sync::LazyLock;

use redis::Script;

/// A file comes before those that it requires.
const FILES: [(&str, &str); 8] = [
    ("requests", include_str!("requests.lua")),
    ("holds", include_str!("holds.lua")),
    ("bucket", include_str!("../../../algorithm/bucket.lua")),
    ("fixed_window", include_str!("../../../algorithm/fixed_window.lua")),
    ("sliding_counter", include_str!("../../../algorithm/sliding_counter.lua")),
    ("sliding_log", include_str!("../../../algorithm/sliding_log.lua")),
    ("sliding_ring", include_str!("../../../algorithm/sliding_ring.lua")),
    ("scale", include_str!("../../../algorithm/scale.lua")),
];

pub static SOURCE: LazyLock<String> = LazyLock::new(|| {
    FILES.iter().fold(include_str!("batch.lua").to_owned(), |source, (name, file)| {
        source.replace(&format!("require('{name}')"), &format!("(function()\n{file}end)()"))
    })
});

pub static DIGEST: LazyLock<String> = LazyLock::new(|| Script::new(&SOURCE).get_hash().to_owned());
