//! Bodies on their way through. None is ever held whole.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
};

use http_body_util::{Either, Full};
use hyper::{
    Response, StatusCode,
    body::{Body, Bytes, Frame, Incoming, SizeHint},
    header::{CACHE_CONTROL, CONTENT_TYPE, HeaderValue},
};

use super::{idle_timer::Pace, upstream::Lease};

/// A request's. The default is none.
#[derive(Default)]
pub struct Upload(Option<(Incoming, Arc<Pace>)>);

impl Upload {
    pub fn new(body: Incoming, pace: &Arc<Pace>) -> Self {
        Self((!body.is_end_stream()).then(|| (body, pace.clone())))
    }
}

impl Body for Upload {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Some((body, pace)) = &mut self.0 else { return Poll::Ready(None) };
        let frame = Pin::new(body).poll_frame(cx);
        pace.set_starved(frame.is_pending());
        frame
    }

    fn is_end_stream(&self) -> bool {
        self.0.as_ref().is_none_or(|(body, _)| body.is_end_stream())
    }

    fn size_hint(&self) -> SizeHint {
        self.0.as_ref().map_or(SizeHint::with_exact(0), |(body, _)| body.size_hint())
    }
}

type Content = Either<Incoming, Full<Bytes>>;

/// A response's. The exchange is over when it is dropped.
pub struct Download {
    content: Content,
    pace: Arc<Pace>,
    _lease: Option<Lease>,
}

impl Download {
    pub fn new(body: Incoming, lease: Option<Lease>, pace: &Arc<Pace>) -> Self {
        Self { content: Either::Left(body), pace: pace.clone(), _lease: lease }
    }

    pub fn refusal(status: StatusCode, pace: &Arc<Pace>) -> Response<Self> {
        let content = Either::Right(format!("{status}\n").into());
        let mut response = Response::new(Self { content, pace: pace.clone(), _lease: None });
        *response.status_mut() = status;
        let headers = [(CONTENT_TYPE, "text/plain"), (CACHE_CONTROL, "no-store")];
        response
            .headers_mut()
            .extend(headers.map(|(name, it)| (name, HeaderValue::from_static(it))));
        response
    }
}

impl Body for Download {
    type Data = Bytes;
    type Error = <Content as Body>::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<Result<Frame<Bytes>, Self::Error>>> {
        Pin::new(&mut self.content).poll_frame(cx)
    }

    fn is_end_stream(&self) -> bool {
        self.content.is_end_stream()
    }

    fn size_hint(&self) -> SizeHint {
        self.content.size_hint()
    }
}

impl Drop for Download {
    fn drop(&mut self) {
        self.pace.rest();
    }
}
