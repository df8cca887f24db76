//! Serves DNS for the cluster's services, from the last view that the agent has had of them, and forwards this
//! machine's queries for other names.

mod answer;
mod forward;
mod machine;
mod offer;

use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;
use std::time::Duration;

use drover_schemas::Service;
use futures::future::join_all;
use kube::runtime::watcher::Config;
use kube::{Api, ResourceExt};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::{TcpListener, TcpStream, UdpSocket};
use tokio::sync::{Notify, watch};
use tokio::task::JoinSet;
use tokio::time::{Instant, sleep, timeout};

use self::answer::{Asker, Directory, Outcome, Transport, answer};
use self::forward::{Turns, forward};
use self::machine::Machine;
pub(crate) use self::offer::{reachable_resolvers, resolvers};
use crate::mirror;
use crate::runner::Host;
use crate::state::{blocking, file};

const PORT: u16 = 53;
const VIEW_FILE: &str = "services.json";
const SAVE_EVERY: Duration = Duration::from_secs(1);
/// The first task on a bridge brings its address up, and has no other name server.
const BIND_AGAIN_AFTER: Duration = Duration::from_millis(200);
/// How often the machine is looked at, and how often for clients that it does not seem to have.
const LOOK_EVERY: Duration = Duration::from_secs(5);
const LOOK_AT_MOST_EVERY: Duration = Duration::from_millis(200);
/// How long such a client's query for another domain waits for a look.
const LOOK_WITHIN: Duration = Duration::from_secs(1);
const QUERY_WITHIN: Duration = Duration::from_secs(10);
const MOST_CONNECTIONS: usize = 256;
const MOST_DATAGRAMS: usize = 1024;
const LONGEST_QUERY: usize = 1232;

/// `None` until there has been one.
type View = watch::Receiver<Option<Directory>>;

/// What is known of the machine, and when it was last looked at.
#[derive(Default)]
struct Look {
    at: Option<Instant>,
    machine: Option<Machine>,
}

struct Resolver {
    host: Arc<Host>,
    view: View,
    look: watch::Sender<Look>,
    look_again: Notify,
    turns: Turns,
}

pub(crate) async fn serve(host: Arc<Host>, addresses: Vec<SocketAddr>) {
    let path = host.dir.0.join(VIEW_FILE);
    let (keeper, view) = watch::channel(blocking(move || file::read(&path).ok().flatten()).await.ok().flatten());
    let resolver = Arc::new(Resolver {
        host: host.clone(),
        view: view.clone(),
        look: watch::Sender::new(Look::default()),
        look_again: Notify::new(),
        turns: Turns::default(),
    });
    let listeners = join_all(addresses.into_iter().map(|address| listen(resolver.clone(), address)));
    tokio::join!(follow(&host, &keeper), save(&host, view.clone()), resolver.keep_looking(), listeners);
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
    offer::note_bound(address);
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
        let decide = |may_forward: bool| {
            let asker = Asker { transport, may_forward, datacenter: &self.host.networks.settings.datacenter };
            answer(query, self.view.borrow().as_ref(), asker)
        };
        let mut upstreams = self.upstreams_for(client);
        // The client may be on a bridge that is new.
        if upstreams.is_none() && matches!(decide(true), Some(Outcome::Forward { .. })) {
            self.await_look().await;
            upstreams = self.upstreams_for(client);
        }
        let upstreams = upstreams.unwrap_or_default();
        match decide(!upstreams.is_empty())? {
            Outcome::Reply(reply) => Some(reply),
            Outcome::Forward { failure } => {
                let Some(_turn) = self.turns.take(client) else { return Some(failure) };
                Some(forward(query, &upstreams, transport).await.unwrap_or(failure))
            }
        }
    }

    /// `None` for another machine, so that the agent is no open resolver.
    fn upstreams_for(&self, client: IpAddr) -> Option<Vec<SocketAddr>> {
        let look = self.look.borrow();
        let machine = look.machine.as_ref().filter(|it| it.has(client) || self.host.networks.has_address(client));
        machine.map(|it| it.upstreams.clone())
    }

    async fn await_look(&self) {
        let mut looks = self.look.subscribe();
        let is_stale = looks.borrow().at.is_none_or(|at| at.elapsed() > LOOK_AT_MOST_EVERY);
        if is_stale {
            self.look_again.notify_one();
            let _ = timeout(LOOK_WITHIN, looks.changed()).await;
        }
    }

    /// In the background, so that no query waits for a disk. What was found last stays if a look fails.
    async fn keep_looking(&self) {
        loop {
            let host = self.host.clone();
            let found = blocking(move || Machine::find(&host)).await.flatten().ok();
            self.look
                .send_modify(|look| *look = Look { at: Some(Instant::now()), machine: found.or(look.machine.take()) });
            let _ = timeout(LOOK_EVERY, self.look_again.notified()).await;
        }
    }
}
