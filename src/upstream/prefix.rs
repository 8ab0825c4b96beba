//! Takes `strip_prefix` off a path, in any spelling that rules would match, and puts a server's own path before it.

use http::Uri;

use super::UpstreamError;
use crate::policy::request::path::{decode_into, each_way_resolved, literal_segments, resolved_segments};

/// Leaves what follows the prefix byte for byte, and a path without the prefix as it is.
pub(super) fn strip(target: &mut Uri, prefix: &[String]) -> Result<(), UpstreamError> {
    let path = target.path();
    let Some(last) = end_of(prefix, &resolved_segments(path)) else {
        // `/api/../x` is under `/api` as written. It would reach the server's `/x`, past the rules for `/api/x`.
        return end_of(prefix, &literal_segments(path)).map_or(Ok(()), |_| Err(UpstreamError::LeavesPrefix));
    };
    // `last` is a slice of `path`.
    let rest = after_separator(&path[last.as_ptr().addr() - path.as_ptr().addr()..]);
    // So would `/api/a%2Fb%2Fc/../../x`, on a server to which `%2F` is no slash. No path has a space to climb back to.
    if each_way_resolved(path).any(|it| end_of(prefix, &it).is_none())
        || each_way_resolved(&format!("/ /{rest}")).any(|it| it.first() != Some(&" "))
    {
        return Err(UpstreamError::LeavesPrefix);
    }
    replace_path(target, format!("/{rest}"))
}

/// Model servers are often named with the version that each call's path begins with, which then comes only once.
pub(super) fn prepend(target: &mut Uri, prefix: &str, is_model_api: bool) -> Result<(), UpstreamError> {
    let path = target.path();
    let Some(last) = prefix.rfind('/').filter(|_| path.starts_with('/')).map(|at| &prefix[at..]) else { return Ok(()) };
    let is_version = is_model_api && matches!(last.as_bytes(), [b'/', b'v', b'0'..=b'9', ..]);
    let rest = path.strip_prefix(last).filter(|rest| is_version && rest.starts_with('/')).unwrap_or(path);
    let (whole, start) = (format!("{prefix}{rest}"), resolved_segments(prefix));
    if each_way_resolved(&whole).chain([resolved_segments(&whole)]).any(|segments| !segments.starts_with(&start)) {
        return Err(UpstreamError::LeavesPrefix);
    }
    replace_path(target, whole)
}

pub fn replace_path(target: &mut Uri, mut path: String) -> Result<(), UpstreamError> {
    path.extend(target.query().into_iter().flat_map(|query| ["?", query]));
    *target = Uri::builder().path_and_query(path).build().map_err(|_| UpstreamError::LeavesPrefix)?;
    Ok(())
}

/// The segment that ends the prefix, if `segments` begin with it.
fn end_of<'a>(prefix: &[String], segments: &[&'a str]) -> Option<&'a str> {
    let start = segments.get(..prefix.len())?;
    let is_same = |(segment, wanted): (&&str, &String)| {
        let mut decoded = String::new();
        decode_into(&mut decoded, segment);
        decoded.eq_ignore_ascii_case(wanted)
    };
    start.last().copied().filter(|_| start.iter().zip(prefix).all(is_same))
}

fn after_separator(text: &str) -> &str {
    let splits = ["/", "%2F", "%2f"].into_iter().filter_map(|separator| text.split_once(separator));
    splits.min_by_key(|(before, _)| before.len()).map_or("", |(_, after)| after)
}
