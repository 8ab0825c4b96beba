//! Each field of the configuration and of a rule is declared once, with [`declare!`]. The declaration tells a reader
//! which fields a map may have and how to read each, and it is all that the JSON Schemas are made from.

use super::shape::{self, Property, ValueShape};
use super::yaml::{Entry, Fields};

/// Declares the fields of one map, as a type with a method for each. A field that nothing reads is thus dead code.
///
/// ```text
/// declare! {
///     struct HealthFields {
///         /// The description, which editors show.
///         every: Duration = time(MILLISECOND), default Duration::from_secs(5);
///         /// "api" is the example that the error gives when the field is missing.
///         name: String = name(), required "api";
///         /// Without a type, the shape is only for the schema, and `Declared::read` is handed the reader.
///         ca = text();
///     }
/// }
///
/// let section = HealthFields::section(entry)?;
/// let every = section.every().get();
/// let ca = section.ca().read(|entry| files.roots(entry));
/// ```
///
/// Everything in [`shape`] is in scope. `struct A: B` has the fields of `B` after its own.
macro_rules! declare {
    ($(
        $(#[$attribute:meta])*
        $visibility:vis struct $Name:ident $(: $Base:ident)? {$(
            $(#[doc = $about:literal])+
            $field:ident $(: $type:ty)? = $shape:expr $(, default $default:expr)? $(, required $example:literal)?;
        )+}
    )+) => {$(
        $(#[$attribute])*
        #[derive(Default)]
        $visibility struct $Name<'a>(declare!(@base 'a $($Base)?));

        const _: () = {
            use $crate::config::declaration::{Declaration, Declared};
            use $crate::config::shape::*;
            use $crate::config::yaml::Fields;

            impl<'a> $Name<'a> {$(
                $(#[doc = $about])+
                pub fn $field(&self) -> declare!(@type 'a $($type)? $(, $default)?) {
                    let declared = Declared::new(self, declare!(@name $field));
                    $(let declared = declared.typed::<$type>(|| $shape);)?
                    declared $(.or($default))? $(.required($example))?
                }
            )+}

            impl<'a> Declaration<'a> for $Name<'a> {
                fn names() -> Vec<&'static str> {
                    [&[$(declare!(@name $field)),+][..] $(, &$Base::names())?].concat()
                }

                fn properties() -> Vec<Property> {
                    let own = [$({
                        let shape $(: ValueShape<$type>)? = $shape;
                        let shape = shape $(.with_default($default))?;
                        let example: &[&str] = &[$($example)?];
                        shape.property(declare!(@name $field), concat!($($about),+).trim(), !example.is_empty())
                    }),+];
                    own.into_iter() $(.chain($Base::properties()))? .collect()
                }

                fn over(fields: Fields<'a>) -> Self {
                    $(let fields = $Base::over(fields);)?
                    Self(fields)
                }
            }

            impl<'a> std::ops::Deref for $Name<'a> {
                type Target = declare!(@base 'a $($Base)?);

                fn deref(&self) -> &Self::Target {
                    &self.0
                }
            }
        };
    )+};
    (@base $a:lifetime) => { $crate::config::yaml::Fields<$a> };
    (@base $a:lifetime $Base:ident) => { $Base<$a> };
    (@type $a:lifetime) => { Declared<'_, $a> };
    (@type $a:lifetime $type:ty) => { Declared<'_, $a, $type> };
    (@type $a:lifetime $type:ty, $default:expr) => {
        Declared<'_, $a, $type, $crate::config::declaration::Preset<$type>>
    };
    (@name r#match) => { "match" };
    (@name r#for) => { "for" };
    (@name $field:ident) => { stringify!($field) };
}

/// [`Declared::forbid`], for several fields of one map.
macro_rules! forbid_each {
    ($fields:ident.{$($field:ident),+}, $context:expr, $fix:expr) => {{ $($fields.$field().forbid($context, $fix);)+ }};
}

pub(super) use {declare, forbid_each};

/// What [`declare!`] makes. Its `Default` is a map that was left out, so every field has its default.
pub trait Declaration<'a>: Default {
    fn names() -> Vec<&'static str>;

    fn properties() -> Vec<Property>;

    fn over(fields: Fields<'a>) -> Self;

    /// See [`Entry::record`].
    fn record(entry: Entry<'a>) -> Option<Self> {
        entry.record(&Self::names()).map(Self::over)
    }

    /// See [`Entry::section`].
    fn section(entry: Entry<'a>) -> Option<Self> {
        entry.section(&Self::names()).map(Self::over)
    }

    fn as_record() -> ValueShape {
        shape::object(Self::properties())
    }

    fn as_section() -> ValueShape {
        Self::as_record().or_null()
    }
}

/// One declared field of one map, whether the file gives it or not.
pub struct Declared<'f, 'a, T = (), D = ()> {
    fields: &'f Fields<'a>,
    name: &'static str,
    /// Only a required field has one.
    example: Option<&'static str>,
    shape: fn() -> ValueShape<T>,
    default: D,
}

/// The default of a field that has one.
pub struct Preset<T>(T);

impl<'f, 'a> Declared<'f, 'a> {
    pub fn new(fields: &'f Fields<'a>, name: &'static str) -> Self {
        Self { fields, name, example: None, shape: ValueShape::default, default: () }
    }

    pub fn typed<T>(self, shape: fn() -> ValueShape<T>) -> Declared<'f, 'a, T> {
        Declared { fields: self.fields, name: self.name, example: self.example, shape, default: () }
    }
}

impl<'f, 'a, T> Declared<'f, 'a, T> {
    pub fn or(self, default: T) -> Declared<'f, 'a, T, Preset<T>> {
        let Self { fields, name, example, shape, default: () } = self;
        Declared { fields, name, example, shape, default: Preset(default) }
    }

    /// Makes reading it report its absence. Readers call this for a field that only some maps need.
    pub fn required(self, example: &'static str) -> Self {
        Self { example: Some(example), ..self }
    }

    /// `None` if it is absent or faulty.
    pub fn get(self) -> Option<T> {
        self.given()
    }
}

impl<T> Declared<'_, '_, T, Preset<T>> {
    /// The default also stands in for a faulty value, so that the reading goes on.
    pub fn get(self) -> T {
        self.given().unwrap_or(self.default.0)
    }

    /// As `get`, but `None` if it is faulty: for a value on which other checks depend.
    pub fn try_get(self) -> Option<T> {
        if self.is_given() { self.given() } else { Some(self.default.0) }
    }
}

impl<'a, T, D> Declared<'_, 'a, T, D> {
    /// A look that reports nothing.
    pub fn entry(&self) -> Option<Entry<'a>> {
        self.fields.get(self.name)
    }

    pub fn is_given(&self) -> bool {
        self.entry().is_some()
    }

    /// What the file says, without the default.
    pub fn given(&self) -> Option<T> {
        self.read(|entry| (self.shape)().read(entry))
    }

    /// For a value whose reading needs more than its entry.
    pub fn read<U>(&self, read: impl FnOnce(Entry<'a>) -> Option<U>) -> Option<U> {
        match self.example {
            Some(example) => self.fields.require(self.name, example).and_then(read),
            None => self.entry().and_then(read),
        }
    }

    /// Reports a fault in the value, if there is a value.
    pub fn fail<U>(&self, problem: impl Into<String>, fix: impl ToString) -> Option<U> {
        self.entry()?.fail(problem, fix)
    }

    /// Rejects the field, if it is there.
    pub fn forbid(&self, context: &str, fix: &str) {
        self.fields.forbid(&[self.name], context, fix);
    }
}
