//! `/api/top`: the heaviest hitters.

use super::answer::{self, Answer, Problem};
use super::query::Query;
use crate::store::Store;
use crate::top::{By, Chart, Span, Top};

const DEFAULT_K: usize = 200;

pub async fn rank(query: &str, top: &Top, store: &Store) -> Result<Answer, Problem> {
    let query = Query::parse(query, &["by", "window", "k", "only"])?;
    let by = query.read("by", "ip, user or path", |text| By::ALL.into_iter().find(|by| by.name() == text))?;
    let span = query.read("window", "1m, 5m or 1h", |text| Span::ALL.into_iter().find(|span| span.name() == text))?;
    let k = query.read("k", "a whole number above 0", |text| text.parse().ok().filter(|k| *k > 0))?;
    let only_limited = query.read("only", "limited", |text| (text == "limited").then_some(()))?.is_some();
    let chart = Chart { by: by.unwrap_or(By::Ip), span: span.unwrap_or(Span::Minute), only_limited };
    answer::json(&top.ranking(store, chart, k.unwrap_or(DEFAULT_K)).await)
}
