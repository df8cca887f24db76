//! Accepts connections: TLS only, with HTTP/2 or HTTP/1.1 inside.

use std::net::IpAddr;
use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use drover_client::WeakMap;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use hyper_util::service::TowerToHyperService;
use parking_lot::Mutex;
use rustls::server::Acceptor;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::LazyConfigAcceptor;
use tokio_util::sync::CancellationToken;
use tower::ServiceExt;

use crate::certificates::Tls;
use crate::error::ApiError;
use crate::limits::{Counted, Share, Taken};

/// For the TLS handshake, the headers of a request, the first valid credential, and the answer to a ping.
const PEER_WITHIN: Duration = Duration::from_secs(10);
const MAX_STREAMS: u32 = 1024;
const STREAM_WINDOW: u32 = 256 << 10;

/// The other end of a connection. Every request carries it.
pub(crate) struct Remote {
    pub address: IpAddr,
    /// The connection counts against its address until it shows a credential, and from then on against that.
    counted: Mutex<(bool, Taken)>,
}

impl Remote {
    pub fn recognize(&self, share: &Arc<Share>) -> Result<(), ApiError> {
        let mut counted = self.counted.lock();
        if !counted.0 {
            *counted = (true, share.take(Counted::Connections, 1)?);
        }
        Ok(())
    }
}

/// Serves until `stopping`, and then until the requests under way have ended. Dropping it closes every connection.
pub(crate) async fn serve(listener: TcpListener, tls: Tls, router: Router, stopping: CancellationToken) {
    let strangers = WeakMap::<Share>::default();
    let mut connections = JoinSet::new();
    while let Some(accepted) = stopping.run_until_cancelled(listener.accept()).await {
        match accepted {
            Ok((stream, from)) => {
                let address = from.ip().to_canonical();
                if let Ok(taken) = strangers.of(&address.to_string()).take(Counted::Connections, 1) {
                    let remote = Arc::new(Remote { address, counted: Mutex::new((false, taken)) });
                    let conversation = converse(stream, tls.clone(), router.clone(), remote.clone(), stopping.clone());
                    connections.spawn(while_welcome(conversation, remote));
                }
            }
            Err(error) => {
                // Usually the descriptors have run out, and accepting again at once would spin.
                tracing::warn!("cannot accept a connection: {error}");
                sleep(Duration::from_millis(200)).await;
            }
        }
        while connections.try_join_next().is_some() {}
    }
    drop(listener);
    while connections.join_next().await.is_some() {}
}

async fn while_welcome(conversation: impl Future<Output = ()>, remote: Arc<Remote>) {
    let mut conversation = std::pin::pin!(conversation);
    if timeout(PEER_WITHIN, &mut conversation).await.is_err() && remote.counted.lock().0 {
        conversation.await;
    }
}

async fn converse(stream: TcpStream, tls: Tls, router: Router, remote: Arc<Remote>, stopping: CancellationToken) {
    let _ = stream.set_nodelay(true);
    let handshake = async {
        let start = LazyConfigAcceptor::new(Acceptor::default(), stream).await?;
        let config = tls.for_client(&start.client_hello());
        start.into_stream(config).await
    };
    // Boxed, so that a connection does not carry its size for life.
    let Some(Ok(stream)) = stopping.run_until_cancelled(Box::pin(handshake)).await else { return };
    let mut builder = Builder::new(TokioExecutor::new());
    builder.http1().timer(TokioTimer::new()).header_read_timeout(PEER_WITHIN);
    builder
        .http2()
        .timer(TokioTimer::new())
        .keep_alive_interval(PEER_WITHIN)
        .keep_alive_timeout(PEER_WITHIN)
        .max_concurrent_streams(MAX_STREAMS)
        .initial_stream_window_size(STREAM_WINDOW)
        // Room for every stream at once, so that logs that nobody reads cannot hold up an agent's heartbeats.
        .initial_connection_window_size(STREAM_WINDOW * MAX_STREAMS);
    let service = router.map_request(move |mut request: http::Request<_>| {
        request.extensions_mut().insert(remote.clone());
        request
    });
    let connection = builder.serve_connection_with_upgrades(TokioIo::new(stream), TowerToHyperService::new(service));
    let mut connection = std::pin::pin!(connection);
    let outcome = match stopping.run_until_cancelled(connection.as_mut()).await {
        Some(outcome) => outcome,
        None => {
            connection.as_mut().graceful_shutdown();
            connection.await
        }
    };
    if let Err(error) = outcome {
        tracing::debug!("a connection ended: {error}");
    }
}
