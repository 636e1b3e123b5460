//! The chart, installed in a whole cluster.
