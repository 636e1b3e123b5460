//! The settings of a Service that goes through the HTTP proxy.

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Http {
    pub cookie: Option<Cookie>,
}

/// The cookie by which a client keeps its backend.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cookie {
    /// Penstock sets it. Each of its attributes starts with a semicolon.
    Inserted { name: Option<String>, attributes: String },
    /// The application sets it.
    Learnt { name: String },
}
