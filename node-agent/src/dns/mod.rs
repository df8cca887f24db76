//! Serves DNS for the cluster's services, from the last view that the agent has had of them, and forwards this
//! machine's queries for other names.

mod answer;
mod forward;
mod machine;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use drover_schemas::Service;
use futures::future::join_all;
use kube::runtime::watcher::Config;
use kube::{Api, ResourceExt};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::{Mutex, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use self::answer::{Asker, Directory, Outcome, Transport, answer};
use self::forward::{Turns, forward};
use self::machine::{Machine, name_servers};
use crate::mirror;
use crate::runner::Host;
use crate::state::{blocking, file};

const PORT: u16 = 53;
const VIEW_FILE: &str = "services.json";
const SAVE_EVERY: Duration = Duration::from_secs(1);
/// The first task on a bridge brings its address up, and has no other name server.
const BIND_AGAIN_AFTER: Duration = Duration::from_millis(200);
/// How long what is known of the machine holds, and how long if it does not have a client.
const LOOK_AGAIN_AFTER: [Duration; 2] = [Duration::from_secs(5), Duration::from_millis(200)];
const QUERY_WITHIN: Duration = Duration::from_secs(10);
const MOST_CONNECTIONS: usize = 256;
const MOST_DATAGRAMS: usize = 1024;
const LONGEST_QUERY: usize = 1232;

/// `None` until there has been one.
type View = watch::Receiver<Option<Directory>>;

struct Resolver {
    host: Arc<Host>,
    view: View,
    /// With when it was looked at.
    machine: Mutex<Option<(Instant, Machine)>>,
    turns: Turns,
}

pub(crate) async fn serve(host: Arc<Host>, addresses: Vec<SocketAddr>) {
    let path = host.dir.0.join(VIEW_FILE);
    let (keeper, view) = watch::channel(blocking(move || file::read(&path).ok().flatten()).await.ok().flatten());
    let resolver = Arc::new(Resolver {
        host: host.clone(),
        view: view.clone(),
        machine: Mutex::default(),
        turns: Turns::default(),
    });
    let listeners = join_all(addresses.into_iter().map(|address| listen(resolver.clone(), address)));
    tokio::join!(follow(&host, &keeper), save(&host, view.clone()), listeners);
}

/// The agent's addresses that a container can ask. Without any, Docker decides.
pub(crate) fn resolvers(addresses: &[SocketAddr], is_on_host_network: bool) -> Vec<String> {
    let is_reachable = |it: &&SocketAddr| it.port() == PORT && (is_on_host_network || !it.ip().is_loopback());
    addresses.iter().filter(is_reachable).map(|it| it.ip().to_string()).collect()
}

/// For a task in its group's network: the agent, or else the host's servers. Never both, since musl asks all at once
/// and takes the first answer.
pub(crate) fn reachable_resolvers(addresses: &[SocketAddr]) -> Vec<String> {
    let own = resolvers(addresses, false);
    if own.is_empty() { name_servers(|it| !it.is_loopback()).iter().map(IpAddr::to_string).collect() } else { own }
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

async fn listen(resolver: Arc<Resolver>, address: SocketAddr) {
    let (host, topic) = (&resolver.host, format!("dns {address}"));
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
    let (datagrams, mut query) = (Arc::new(datagrams), [0; LONGEST_QUERY]);
    let (mut replies, mut conversations) = (JoinSet::new(), JoinSet::new());
    loop {
        tokio::select! {
            received = datagrams.recv_from(&mut query), if replies.len() < MOST_DATAGRAMS => {
                let Ok((length, client)) = received else { continue };
                let (resolver, socket, query) = (resolver.clone(), datagrams.clone(), query[..length].to_vec());
                replies.spawn(async move {
                    let reply = resolver.reply(&query, client.ip(), Transport::Udp).await;
                    reply.iter().for_each(|reply| _ = socket.try_send_to(reply, client));
                });
            }
            accepted = connections.accept(), if conversations.len() < MOST_CONNECTIONS => match accepted {
                Ok((stream, client)) => drop(conversations.spawn(converse(stream, client.ip(), resolver.clone()))),
                Err(_) => sleep(Duration::from_millis(10)).await,
            },
            Some(_) = conversations.join_next() => {}
            Some(_) = replies.join_next() => {}
        }
    }
}

async fn converse(mut stream: TcpStream, client: IpAddr, resolver: Arc<Resolver>) {
    loop {
        let exchange = async {
            let query = read_message(&mut stream).await?;
            write_message(&mut stream, &resolver.reply(&query, client, Transport::Tcp).await?).await
        };
        let Ok(Some(())) = timeout(QUERY_WITHIN, exchange).await else { return };
    }
}

async fn read_message(stream: &mut TcpStream) -> Option<Vec<u8>> {
    let mut message = vec![0; stream.read_u16().await.ok()?.into()];
    stream.read_exact(&mut message).await.ok().map(|_| message)
}

async fn write_message(stream: &mut TcpStream, message: &[u8]) -> Option<()> {
    stream.write_all(&[&u16::try_from(message.len()).ok()?.to_be_bytes(), message].concat()).await.ok()
}

impl Resolver {
    async fn reply(&self, query: &[u8], client: IpAddr, transport: Transport) -> Option<Vec<u8>> {
        let upstreams = self.upstreams_for(client).await;
        let asker = Asker {
            transport,
            may_forward: !upstreams.is_empty(),
            datacenter: &self.host.networks.settings.datacenter,
        };
        let outcome = answer(query, self.view.borrow().as_ref(), asker)?;
        match outcome {
            Outcome::Reply(reply) => Some(reply),
            Outcome::Forward { failure } => {
                let Some(_turn) = self.turns.take(client) else { return Some(failure) };
                Some(forward(query, &upstreams, transport).await.unwrap_or(failure))
            }
        }
    }

    /// There are none for another machine, so that the agent is no open resolver.
    async fn upstreams_for(&self, client: IpAddr) -> Vec<SocketAddr> {
        let is_local = |machine: &Machine| machine.has(client) || self.host.networks.has_address(client);
        let mut known = self.machine.lock().await;
        if known.as_ref().is_none_or(|(at, machine)| at.elapsed() > LOOK_AGAIN_AFTER[usize::from(!is_local(machine))]) {
            let host = self.host.clone();
            let machine = blocking(move || Machine::find(&host)).await.unwrap_or_default();
            *known = Some((Instant::now(), machine));
        }
        known.as_ref().filter(|(_, machine)| is_local(machine)).map(|(_, it)| it.upstreams.clone()).unwrap_or_default()
    }
}
