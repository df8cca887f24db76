//! One gRPC call on a connection of its own.

use http::uri::PathAndQuery;
use hyper_util::rt::TokioIo;
use prost::Message;
use tokio::io::{AsyncRead, AsyncWrite};
use tonic::transport::Endpoint;
use tonic::{Request, Status};

/// `method` is as in `/package.Service/Method`. It has no deadline of its own.
pub(crate) async fn call<Answer: Message + Default + 'static>(
    stream: impl AsyncRead + AsyncWrite + Send + Unpin + 'static,
    method: &'static str,
    request: impl Message + 'static,
) -> Result<Answer, Status> {
    let mut stream = Some(TokioIo::new(stream));
    let connector = tower::service_fn(move |_| std::future::ready(stream.take().ok_or("the connection was closed")));
    let unavailable = |error: tonic::transport::Error| Status::unavailable(drover_client::chain(&error));
    let channel = Endpoint::from_static("http://localhost").connect_with_connector(connector).await;
    let mut client = tonic::client::Grpc::new(channel.map_err(unavailable)?);
    client.ready().await.map_err(unavailable)?;
    let (path, codec) = (PathAndQuery::from_static(method), tonic_prost::ProstCodec::default());
    client.unary(Request::new(request), path, codec).await.map(tonic::Response::into_inner)
}

pub(crate) fn describe(status: &Status) -> String {
    format!("{:?}: {}", status.code(), status.message())
}
