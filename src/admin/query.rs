//! The parameters of an API request.

use std::borrow::Cow;

use super::answer::Problem;

pub struct Query<'a>(Vec<(Cow<'a, str>, Cow<'a, str>)>);

impl<'a> Query<'a> {
    /// A misspelt parameter is an error: ignoring it would answer another question than the one asked.
    pub fn parse(text: &'a str, known: &[&str]) -> Result<Self, Problem> {
        let pairs: Vec<_> = form_urlencoded::parse(text.as_bytes()).collect();
        if pairs.iter().any(|(name, _)| !known.contains(&name.as_ref())) {
            return Err(Problem::bad_request(format!("Unknown parameter. This route takes {}.", known.join(", "))));
        }
        Ok(Self(pairs))
    }

    pub fn all(&self, name: &str) -> Vec<&str> {
        self.0.iter().filter(|(found, _)| found == name).map(|(_, value)| value.as_ref()).collect()
    }

    pub fn one(&self, name: &str) -> Result<Option<&str>, Problem> {
        match self.all(name)[..] {
            [] => Ok(None),
            [value] => Ok(Some(value)),
            _ => Err(Problem::bad_request(format!("{name} may be given only once."))),
        }
    }

    /// `expected` completes "NAME must be".
    pub fn read<T>(&self, name: &str, expected: &str, parse: impl Fn(&str) -> Option<T>) -> Result<Option<T>, Problem> {
        let invalid = || Problem::bad_request(format!("{name} must be {expected}."));
        self.one(name)?.map(|value| parse(value).ok_or_else(invalid)).transpose()
    }
}
