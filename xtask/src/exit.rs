//! Exit codes that `cargo xtask test` takes for neither a pass nor a failure.

/// `true` for a test that runs in a process of its own, beside others. Only then may it exit with
/// [`RUN_ALONE`] or [`RUN_IN_SHARED_CLUSTER`].
pub const IN_POOL: &str = "LAB_IN_POOL";

/// This machine cannot run the test. The last line of the output says why.
pub const UNAVAILABLE: u8 = 69;
/// The test is to run again once nothing else does.
pub const RUN_ALONE: u8 = 75;
/// The test is to run again, in one process with all others that use the shared cluster.
pub const RUN_IN_SHARED_CLUSTER: u8 = 76;
