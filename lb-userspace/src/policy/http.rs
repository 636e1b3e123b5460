//! What a Service asks for whose requests are to be read.

#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Http {
    pub cookie: Option<Cookie>,
}

/// The cookie by which a client keeps its backend.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Cookie {
    /// Penstock sets it. Each of its attributes starts with a semicolon.
    Inserted { name: Option<String>, attributes: String },
    /// The application does.
    Learnt { name: String },
}
