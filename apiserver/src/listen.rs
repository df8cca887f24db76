//! Accepts connections: TLS only, with HTTP/2 or HTTP/1.1 inside.

use std::sync::Arc;
use std::time::Duration;

use axum::Router;
use hyper_util::rt::{TokioExecutor, TokioIo, TokioTimer};
use hyper_util::server::conn::auto::Builder;
use hyper_util::service::TowerToHyperService;
use rustls::ServerConfig;
use tokio::net::{TcpListener, TcpStream};
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};
use tokio_rustls::TlsAcceptor;

/// For the TLS handshake, for the headers of a request, and for the answer to a ping.
const PEER_WITHIN: Duration = Duration::from_secs(10);
const MAX_STREAMS: u32 = 1024;
const STREAM_WINDOW: u32 = 256 << 10;

/// Serves until it is dropped, which closes every connection.
pub(crate) async fn serve(listener: TcpListener, tls: Arc<ServerConfig>, router: Router) -> ! {
    let acceptor = TlsAcceptor::from(tls);
    let mut connections = JoinSet::new();
    loop {
        match listener.accept().await {
            Ok((stream, _)) => drop(connections.spawn(converse(stream, acceptor.clone(), router.clone()))),
            Err(error) => {
                // Usually the descriptors have run out, and accepting again at once would spin.
                tracing::warn!("cannot accept a connection: {error}");
                sleep(Duration::from_millis(200)).await;
            }
        }
        while connections.try_join_next().is_some() {}
    }
}

async fn converse(stream: TcpStream, acceptor: TlsAcceptor, router: Router) {
    let _ = stream.set_nodelay(true);
    let Ok(Ok(stream)) = timeout(PEER_WITHIN, acceptor.accept(stream)).await else { return };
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
    if let Err(error) =
        builder.serve_connection_with_upgrades(TokioIo::new(stream), TowerToHyperService::new(router)).await
    {
        tracing::debug!("a connection ended: {error}");
    }
}
