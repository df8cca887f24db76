//! A TCP relay whose connections can fall silent without closing, as over a broken network.

use std::net::SocketAddr;

use tokio::net::{TcpListener, TcpStream};
use tokio::sync::watch;
use tokio::task::{AbortHandle, JoinSet};

use crate::api::RUNTIME;
use crate::half_open::Wire;
use crate::{HalfOpen, own_address};

pub struct Relay {
    pub address: SocketAddr,
    pub half_open: HalfOpen,
    silent: watch::Sender<bool>,
    task: AbortHandle,
}

impl Relay {
    pub fn to(url: &str) -> Self {
        Self::in_turn(&[url])
    }

    /// Each connection goes to the next of `urls`, as through a load balancer.
    pub fn in_turn(urls: &[impl AsRef<str>]) -> Self {
        let address =
            |url: &str| url.rsplit('/').next().and_then(|text| text.parse().ok()).expect("a URL with an address");
        let mut targets = urls.iter().map(|url| address(url.as_ref())).collect::<Vec<SocketAddr>>().into_iter().cycle();
        let listener = RUNTIME.block_on(TcpListener::bind((own_address(), 0))).expect("a free port");
        let (address, (silent, silence)) = (listener.local_addr().expect("it is bound"), watch::channel(false));
        let half_open = HalfOpen::default();
        let fault = half_open.clone();
        let task = RUNTIME.spawn(async move {
            let mut connections = JoinSet::new();
            while let (Ok((client, _)), Some(target)) = (listener.accept().await, targets.next()) {
                connections.spawn(carry(fault.wrap(client), target, silence.clone()));
            }
        });
        Self { address, half_open, silent, task: task.abort_handle() }
    }

    /// A connection that has been silenced stays so. After the silence only new ones work.
    pub fn silence(&self, silent: bool) {
        self.silent.send_replace(silent);
    }
}

async fn carry(mut client: Wire, target: SocketAddr, mut silence: watch::Receiver<bool>) -> std::io::Result<()> {
    let mut server = TcpStream::connect(target).await?;
    tokio::select! {
        biased;
        _ = silence.wait_for(|silent| *silent) => {}
        outcome = tokio::io::copy_bidirectional(&mut client, &mut server) => return outcome.map(drop),
    }
    std::future::pending().await
}

impl Drop for Relay {
    fn drop(&mut self) {
        self.task.abort();
    }
}
