//! Serves DNS for the cluster's services, from the last view that the agent has had of them.

mod answer;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use drover_schemas::Service;
use futures::future::join_all;
use kube::runtime::watcher::Config;
use kube::{Api, ResourceExt};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::watch;
use tokio::task::JoinSet;
use tokio::time::{sleep, timeout};

use self::answer::{Directory, Transport, answer};
use crate::mirror;
use crate::runner::Host;
use crate::state::{blocking, file};

const PORT: u16 = 53;
const VIEW_FILE: &str = "services.json";
const SAVE_EVERY: Duration = Duration::from_secs(1);
const BIND_AGAIN_AFTER: Duration = Duration::from_secs(2);
const QUERY_WITHIN: Duration = Duration::from_secs(10);
const MOST_CONNECTIONS: usize = 256;
const LONGEST_QUERY: usize = 1232;

/// `None` until there has been one.
type View = watch::Receiver<Option<Directory>>;

pub(crate) async fn serve(host: Arc<Host>, addresses: Vec<SocketAddr>) {
    let path = host.dir.0.join(VIEW_FILE);
    let (keeper, view) = watch::channel(blocking(move || file::read(&path).ok().flatten()).await.ok().flatten());
    let listeners = join_all(addresses.into_iter().map(|address| listen(&host, address, view.clone())));
    tokio::join!(follow(&host, &keeper), save(&host, view.clone()), listeners);
}

/// None if the agent serves no DNS that the container can reach, so that Docker decides.
pub(crate) fn resolvers(addresses: &[SocketAddr], is_on_host_network: bool) -> Vec<String> {
    let is_served = addresses.iter().any(|it| it.port() == PORT && (is_on_host_network || !it.ip().is_loopback()));
    if is_served { reachable_resolvers(addresses, is_on_host_network) } else { Vec::new() }
}

/// What a container is given: the agent first, which refuses other names, and then the host's own.
pub(crate) fn reachable_resolvers(addresses: &[SocketAddr], is_on_host_network: bool) -> Vec<String> {
    let is_reachable = |address: &IpAddr| is_on_host_network || !address.is_loopback();
    let own: Vec<IpAddr> =
        addresses.iter().filter(|it| it.port() == PORT).map(SocketAddr::ip).filter(is_reachable).collect();
    let named_in = |path: &str| {
        let text = std::fs::read_to_string(path).unwrap_or_default();
        let named = text.lines().filter_map(|line| line.strip_prefix("nameserver")?.trim().parse().ok());
        Some(named.filter(is_reachable).collect::<Vec<IpAddr>>()).filter(|all| !all.is_empty())
    };
    // The second has the servers behind systemd's stub.
    let files = ["/etc/resolv.conf", "/run/systemd/resolve/resolv.conf"].into_iter();
    own.iter().copied().chain(files.filter_map(named_in).next().unwrap_or_default()).map(|it| it.to_string()).collect()
}

async fn follow(host: &Host, view: &watch::Sender<Option<Directory>>) {
    let key = |service: &Service| format!("{}/{}", service.namespace().unwrap_or_default(), service.name_any());
    mirror::keep((Api::all(host.credential.client.kube()), Config::default()), view, key, |it| it.spec.into()).await;
}

/// So that an agent which restarts while the server is away still answers.
async fn save(host: &Host, mut view: View) {
    while view.changed().await.is_ok() {
        let (path, directory) = (host.dir.0.join(VIEW_FILE), view.borrow_and_update().clone());
        let _ = blocking(move || file::write_atomically(&path, &directory)).await;
        sleep(SAVE_EVERY).await;
    }
}

async fn listen(host: &Host, address: SocketAddr, view: View) {
    let topic = format!("dns {address}");
    let (datagrams, connections) = loop {
        match tokio::try_join!(UdpSocket::bind(address), TcpListener::bind(address)) {
            Ok(sockets) => break sockets,
            // Such as the address of a bridge that is not up yet.
            Err(error) => {
                host.complaints.lock().insert(topic.clone(), format!("DNS cannot listen on {address}: {error}"))
            }
        };
        sleep(BIND_AGAIN_AFTER).await;
    };
    host.complaints.lock().remove(&topic);
    let (mut query, mut conversations) = ([0; LONGEST_QUERY], JoinSet::new());
    loop {
        tokio::select! {
            received = datagrams.recv_from(&mut query) => {
                let Ok((length, client)) = received else { continue };
                let reply = answer(&query[..length], view.borrow().as_ref(), Transport::Udp);
                reply.iter().for_each(|reply| _ = datagrams.try_send_to(reply, client));
            }
            accepted = connections.accept(), if conversations.len() < MOST_CONNECTIONS => match accepted {
                Ok((stream, _)) => drop(conversations.spawn(converse(stream, view.clone()))),
                Err(_) => sleep(Duration::from_millis(10)).await,
            },
            Some(_) = conversations.join_next() => {}
        }
    }
}

async fn converse(mut stream: TcpStream, view: View) {
    let mut exchange = async || {
        let mut query = vec![0; stream.read_u16().await.ok()?.into()];
        stream.read_exact(&mut query).await.ok()?;
        let reply = answer(&query, view.borrow().as_ref(), Transport::Tcp)?;
        stream.write_all(&[&u16::try_from(reply.len()).ok()?.to_be_bytes(), &reply[..]].concat()).await.ok()
    };
    while let Ok(Some(())) = timeout(QUERY_WITHIN, exchange()).await {}
}
