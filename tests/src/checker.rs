//! Runs the Python programs in `checkers/`, which read kpx's files with other people's software.

use std::env;
use std::ffi::OsStr;
use std::path::Path;
use std::process::Command;

use serde_json::Value;

use crate::run;

/// What a checker prints.
#[track_caller]
pub fn check<'a>(checker: &str, arguments: impl IntoIterator<Item = &'a OsStr>) -> Value {
    let python = env::var_os("KPX_PYTHON").expect("KPX_PYTHON has python-packages.txt installed");
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("checkers");
    let output = run(Command::new(python)
        .arg(folder.join(checker))
        .args(arguments));
    serde_json::from_str(&output).expect("a checker prints JSON")
}

/// Opens a page in Chromium for one of `page.py`'s actions. It must stay offline and without errors.
#[track_caller]
pub fn browse(action: &str, page: &Path) -> Value {
    let facts = check("page.py", [action.as_ref(), page.as_os_str()]);
    for kind in ["errors", "requests"] {
        assert_eq!(facts[kind], Value::Array(Vec::new()), "{kind}");
    }
    facts
}
