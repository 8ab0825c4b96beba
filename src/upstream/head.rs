//! A request's head on its way to a server.

use std::borrow::Cow;

use http::{HeaderMap, HeaderName, HeaderValue, Method, Uri};
use smallvec::SmallVec;

/// Most requests gain a few headers and lose none. So it borrows the client's, and copies them only for other changes.
pub struct RequestHead<'a> {
    pub method: &'a Method,
    /// In origin form.
    pub target: Cow<'a, Uri>,
    headers: Cow<'a, HeaderMap>,
    /// Each takes the place of all lines of its name in `headers`.
    replacements: SmallVec<[(HeaderName, HeaderValue); 3]>,
}

impl<'a> RequestHead<'a> {
    /// No header may be about the client's own connection.
    pub fn new(method: &'a Method, target: &'a Uri, headers: &'a HeaderMap) -> Self {
        Self { method, target: Cow::Borrowed(target), headers: Cow::Borrowed(headers), replacements: SmallVec::new() }
    }

    /// The values of the lines with this name.
    pub fn values(&self, name: &HeaderName) -> impl Iterator<Item = &HeaderValue> + use<'_> {
        let replacement = self.replacement(name);
        replacement.into_iter().chain(self.headers.get_all(name).into_iter().filter(move |_| replacement.is_none()))
    }

    pub fn first(&self, name: &HeaderName) -> Option<&HeaderValue> {
        self.replacement(name).or_else(|| self.headers.get(name))
    }

    pub fn set(&mut self, name: HeaderName, value: HeaderValue) {
        self.replacements.retain(|(known, _)| *known != name);
        self.replacements.push((name, value));
    }

    pub fn headers_mut(&mut self) -> &mut HeaderMap {
        let headers = self.headers.to_mut();
        self.replacements.drain(..).for_each(|(name, value)| _ = headers.insert(name, value));
        headers
    }

    pub(super) fn lines(&self) -> impl Iterator<Item = (&HeaderName, &HeaderValue)> {
        let kept = self.headers.iter().filter(|(name, _)| self.replacement(name).is_none());
        kept.chain(self.replacements.iter().map(|(name, value)| (name, value)))
    }

    pub(super) fn path_and_query(&self) -> &str {
        self.target.path_and_query().map_or("/", |target| target.as_str())
    }

    fn replacement(&self, name: &HeaderName) -> Option<&HeaderValue> {
        self.replacements.iter().find_map(|(known, value)| (known == name).then_some(value))
    }
}
