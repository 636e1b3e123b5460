//! The counts of connections are corrected in `frontends/counts.rs`.
