//! What nodes send each other, or must work out alike. It is fixed between releases.

pub mod claim;
pub mod hash;
pub mod tunnel;
