//! The account that a request's API key belongs to.

use std::sync::Arc;

/// A copy of one row, so that a long request does not keep an old table in memory. Cheap to clone.
#[derive(Clone)]
pub struct Account {
    columns: Arc<[Box<str>]>,
    cells: Arc<str>,
    /// The account that the column [`Self::PARENT`] names, if there is one.
    parent: Option<Arc<Self>>,
}

impl Account {
    pub const SEPARATOR: char = '\0';
    pub const PARENT: &str = "parent";
    /// Of an account and those above it.
    pub const MOST_LEVELS: usize = 4;

    /// `cells` are the account's ID and then a value for each of `columns`, with [`Self::SEPARATOR`] between them.
    /// Empty values at the end may be left out.
    pub fn new(columns: Arc<[Box<str>]>, cells: &str) -> Self {
        Self { columns, cells: cells.into(), parent: None }
    }

    /// An account of which only the ID is known.
    pub fn named(id: &str) -> Self {
        Self::new(Arc::default(), id)
    }

    pub fn id(&self) -> &str {
        self.cells.split(Self::SEPARATOR).next().unwrap_or_default()
    }

    /// Empty values are left out.
    pub fn with_columns<'a>(id: &str, columns: impl IntoIterator<Item = (&'a str, &'a str)>) -> Self {
        let (mut names, mut cells) = (Vec::new(), id.to_owned());
        for (name, value) in columns.into_iter().filter(|(_, value)| !value.is_empty()) {
            names.push(name.into());
            cells.extend([Self::SEPARATOR].into_iter().chain(value.chars()));
        }
        Self::new(names.into(), &cells)
    }

    pub fn under(self, parent: Option<Self>) -> Self {
        Self { parent: parent.map(Arc::new), ..self }
    }

    /// Looks up its parent, and that one's. A circle ends with the last level.
    pub fn with_ancestors(self, find: impl Fn(&str) -> Option<Self>) -> Self {
        self.with_levels(Self::MOST_LEVELS, &find)
    }

    fn with_levels(self, levels: usize, find: &impl Fn(&str) -> Option<Self>) -> Self {
        let parent = self.own_column(Self::PARENT).filter(|_| levels > 1).and_then(find);
        self.under(parent.map(|parent| parent.with_levels(levels - 1, find)))
    }

    /// `None` for an empty cell too. `parent.NAME` is the parent's column `NAME`.
    pub fn column(&self, name: &str) -> Option<&str> {
        self.own_column(name).or_else(|| self.parent.as_ref()?.column(of_parent(name)?))
    }

    /// As [`Self::column`], but an account that has no parent stands in for it.
    pub fn column_or_own(&self, name: &str) -> Option<&str> {
        match (self.own_column(name), of_parent(name), &self.parent) {
            (Some(value), ..) => Some(value),
            (None, Some(rest), Some(parent)) => parent.column_or_own(rest),
            (None, Some(rest), None) => {
                self.own_column(Self::PARENT).map_or_else(|| self.column_or_own(rest), |_| None)
            }
            (None, None, _) => (name == Self::PARENT).then(|| self.id()),
        }
    }

    fn own_column(&self, name: &str) -> Option<&str> {
        let index = self.columns.iter().position(|column| **column == *name)?;
        self.values().nth(index).filter(|value| !value.is_empty())
    }

    /// Its own columns that have a value, with that value.
    pub fn columns(&self) -> impl Iterator<Item = (&str, &str)> {
        self.columns.iter().map(AsRef::as_ref).zip(self.values()).filter(|(_, value)| !value.is_empty())
    }

    /// Roughly the bytes that it takes, if it shares its columns with no other.
    pub fn size(&self) -> usize {
        self.cells.len() + self.columns.iter().map(|name| size_of_val(name) + name.len()).sum::<usize>()
    }

    fn values(&self) -> impl Iterator<Item = &str> {
        self.cells.split(Self::SEPARATOR).skip(1)
    }
}

fn of_parent(column: &str) -> Option<&str> {
    column.strip_prefix(Account::PARENT)?.strip_prefix('.')
}

/// The name that a column has in the account whose own it is: `parent.budget` is `budget`.
pub fn own_name(column: &str) -> &str {
    of_parent(column).map_or(column, own_name)
}

/// Leaves out the columns, which may hold secrets.
impl std::fmt::Debug for Account {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_tuple("Account").field(&self.id()).finish()
    }
}

/// Why a request that needs an account has none. The text is what its client is told.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum AccountFault {
    #[error("The request needs an API key.")]
    NoKey,
    #[error("The API key is not known.")]
    UnknownKey,
    #[error("The request gives two different API keys.")]
    TwoKeys,
    #[error("The API key can't be checked right now.")]
    Unavailable,
}
