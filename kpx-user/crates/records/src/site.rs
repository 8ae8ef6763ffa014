//! A place in a program.

use serde::{Deserialize, Serialize};

impl crate::Object {
    /// The base name.
    pub fn name(&self) -> &str {
        self.path.rsplit('/').next().unwrap_or_default()
    }
}

/// A place in the program.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Site {
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// The base name of the executable or library.
    pub object: Option<String>,
    pub offset: Option<u64>,
    /// Only for a function without a name.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub near: Option<Neighbour>,
}

/// A named function by which a stripped one can be told.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct Neighbour {
    pub relation: Relation,
    pub function: String,
}

/// Direct, or through other functions.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Relation {
    Caller,
    Callee,
}

/// What stands for the name of the stripped function that starts at an address.
pub fn address_name(object: &str, start: u64) -> String {
    format!("{object}+{start:#x}")
}

/// The object and the address of such a name.
pub fn split_address_name(name: &str) -> Option<(&str, u64)> {
    let (object, start) = name.rsplit_once("+0x")?;
    Some((object, u64::from_str_radix(start, 16).ok()?))
}

/// The name of the lock that lets one thread at a time run Python. No variable can have it.
pub const GIL: &str = "Python's GIL";

impl Site {
    /// Only a script's lines have a file, but no object.
    pub fn is_python(&self) -> bool {
        self.object.is_none() && self.file.is_some()
    }

    /// Whether its function goes by an address.
    pub fn is_stripped(&self) -> bool {
        let name = self.function.as_deref().and_then(split_address_name);
        name.is_some_and(|(object, _)| self.object.as_deref() == Some(object))
    }
}
