//! Streams request and response bodies. None is ever buffered whole.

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

use super::{
    idle_timer::{IdleTimer, Phase},
    upstream::InFlight,
};

/// The default is an empty body.
#[derive(Default)]
pub struct RequestBody(Option<(Incoming, Arc<IdleTimer>)>);

impl RequestBody {
    pub fn new(body: Incoming, timer: &Arc<IdleTimer>) -> Self {
        Self((!body.is_end_stream()).then(|| (body, timer.clone())))
    }
}

impl Body for RequestBody {
    type Data = Bytes;
    type Error = hyper::Error;

    fn poll_frame(
        mut self: Pin<&mut Self>,
        cx: &mut Context,
    ) -> Poll<Option<hyper::Result<Frame<Bytes>>>> {
        let Some((body, timer)) = &mut self.0 else { return Poll::Ready(None) };
        let frame = Pin::new(body).poll_frame(cx);
        timer.set_starved(frame.is_pending());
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

/// The exchange is over when it is dropped.
pub struct ResponseBody {
    content: Content,
    timer: Arc<IdleTimer>,
    _in_flight: Option<InFlight>,
}

impl ResponseBody {
    pub fn new(body: Incoming, in_flight: Option<InFlight>, timer: &Arc<IdleTimer>) -> Self {
        Self { content: Either::Left(body), timer: timer.clone(), _in_flight: in_flight }
    }

    pub fn refusal(status: StatusCode, timer: &Arc<IdleTimer>) -> Response<Self> {
        let content = Either::Right(format!("{status}\n").into());
        let mut response = Response::new(Self { content, timer: timer.clone(), _in_flight: None });
        *response.status_mut() = status;
        response.headers_mut().insert(CONTENT_TYPE, HeaderValue::from_static("text/plain"));
        response.headers_mut().insert(CACHE_CONTROL, HeaderValue::from_static("no-store"));
        response
    }
}

impl Body for ResponseBody {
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

impl Drop for ResponseBody {
    fn drop(&mut self) {
        self.timer.enter(Phase::Idle);
    }
}
