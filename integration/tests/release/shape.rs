//! Compile-time checks of a type's fields, variants and traits.

use std::fmt::{Debug, Display};
use std::panic::{RefUnwindSafe, UnwindSafe};
use std::str::FromStr;

use serde::Serialize;
use serde::de::DeserializeOwned;

/// Destructures the struct without `..`, checks each field's type, and builds it with a literal.
macro_rules! exhaustive_struct {
    ($type:ident { $($field:ident: $field_type:ty),* $(,)? }) => {
        let _ = |$type { $($field),* }: $type| {
            $(let $field: $field_type = $field;)*
            let _ = $type { $($field),* };
        };
    };
}

/// Matches the enum without a wildcard, checks each field's type, and builds each variant. The
/// fields of a tuple variant are given names, which are only used as bindings.
macro_rules! exhaustive_enum {
    ($type:ident {
        $($variant:ident
            $({ $($field:ident: $field_type:ty),* })?
            $(( $($binding:ident: $binding_type:ty),* ))?
        ),* $(,)?
    }) => {
        let _ = |value: $type| match value {
            $($type::$variant $({ $($field),* })? $(( $($binding),* ))? => {
                $($(let $field: $field_type = $field;)*)?
                $($(let $binding: $binding_type = $binding;)*)?
                let _: $type = $type::$variant $({ $($field),* })? $(( $($binding),* ))?;
            })*
        };
    };
}

/// Moves the public fields out of a struct that has others too, and checks their types.
macro_rules! public_fields {
    ($type:ident { $($field:ident: $field_type:ty),* $(,)? }) => {
        let _ = |$type { $($field,)* .. }: $type| {
            $(let _: $field_type = $field;)*
        };
    };
}

/// Checks that each type has the bounds.
macro_rules! implements {
    ([$($type:ty),*]: $($bounds:tt)*) => {{
        fn check<T: $($bounds)*>() {}
        $(check::<$type>();)*
    }};
}

/// Every auto trait.
pub trait Auto: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe {}
impl<T: Send + Sync + Unpin + UnwindSafe + RefUnwindSafe> Auto for T {}

/// What most types derive.
pub trait Data: Auto + Debug + Clone + Eq {}
impl<T: Auto + Debug + Clone + Eq> Data for T {}

/// Both of serde's traits.
pub trait Serde: Serialize + DeserializeOwned {}
impl<T: Serialize + DeserializeOwned> Serde for T {}

/// An enum whose variants are written as keywords.
pub trait Keyword: Data + Copy + Serde + Display + FromStr<Err = String> {}
impl<T: Data + Copy + Serde + Display + FromStr<Err = String>> Keyword for T {}

/// An error that can be sent to another thread.
pub trait SendError: std::error::Error + Send + Sync + Unpin + 'static {}
impl<T: std::error::Error + Send + Sync + Unpin + 'static> SendError for T {}
