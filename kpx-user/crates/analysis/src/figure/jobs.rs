//! The figures of watched jobs, which all rest on samples.

use super::{ESTIMATED, Figure};

pub fn efficiency(share: Option<f64>) -> Figure {
    ESTIMATED.share(share)
}
