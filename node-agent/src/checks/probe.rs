//! One test of a task: a request, a connection, or a command beside it.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};
use std::time::Duration;

use bytes::Bytes;
use drover_client::Frame;
use drover_schemas::protocol::ExecOptions;
use drover_schemas::{AddressMode, Allocation, Check, CheckKind, CheckTls, Driver, Task, Text};
use futures::{StreamExt, stream};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};
use tokio::net::TcpStream;
use tokio::sync::mpsc;
use tokio::time::timeout;
use tokio_util::either::Either;

use super::request;
use crate::driver::{RunId, RunSpec, Terminal};
use crate::environment::{self, Variables};
use crate::runner::Host;
use crate::{grpc, network, tls};

/// Docker's proxy accepts a connection itself, and closes it within this time if nothing listens in the container.
const PROXY_CLOSES_WITHIN: Duration = Duration::from_millis(100);
const KEPT_OUTPUT: usize = 200;

pub(crate) struct Port {
    number: u16,
    /// That of its host network if it names one, or the allocation's own.
    address: Option<IpAddr>,
    /// The run at whose container's address it is.
    container: Option<RunId>,
}

/// Of gRPC's health protocol.
const SERVING: i32 = 1;

pub(crate) enum Probe {
    Http { port: Port, tls: Option<CheckTls>, request: Box<http::Request<Bytes>>, reserved: Vec<u16> },
    Tcp { port: Port, is_proxied: bool },
    Grpc { port: Port, tls: Option<CheckTls>, service: String },
    Script { run: RunId, spec: Box<RunSpec>, command: Vec<String> },
}

impl Probe {
    /// `run` is that of the check's task.
    pub fn new(
        host: &Host,
        allocation: &Allocation,
        check: &Check,
        task: &Task,
        run: RunId,
        supplied: &Variables,
    ) -> Result<Self, String> {
        let name = check.port.clone().unwrap_or_default();
        let (mode, outer) = (check.address_mode, host.addresses.chosen(&allocation.spec, &name));
        let port = || {
            let endpoint = host.endpoint_of(allocation, Some(&name), mode, &task.name);
            let has_own_network = task.driver == Driver::Docker && task.config.network_mode.as_deref() != Some("host");
            let container = (mode == AddressMode::Driver && has_own_network).then(|| run.clone());
            // A number that is meant for the group's network is never dialled on the node.
            let is_reserved = allocation.spec.ports.contains_key(&name);
            if mode == AddressMode::Alloc && !is_reserved && host.networks.address(allocation).is_none() {
                return Err("its network has no address".to_owned());
            }
            let address = if mode == AddressMode::Alloc { Some(endpoint.ip()) } else { outer };
            let number =
                Some(endpoint.port()).filter(|it| *it != 0).ok_or_else(|| format!("there is no port {name:?}"))?;
            Ok::<_, String>(Port { number, address, container })
        };
        let (tls, expand) =
            (check.tls.clone(), |text: &str| environment::expand_as_nomad(host, allocation, task, text));
        Ok(match check.kind {
            CheckKind::Http => {
                let mut request = http::Request::builder().method(check.method.as_deref().unwrap_or("GET"));
                for (name, value) in &check.header {
                    request = request.header(name, expand(value)?);
                }
                let body = Bytes::from(expand(check.body.as_deref().unwrap_or_default())?);
                let request = request.uri(expand(check.path())?).body(body).map_err(|error| error.to_string())?;
                let reserved = allocation.spec.ports.values().copied().collect();
                Self::Http { port: port()?, tls, request: request.into(), reserved }
            }
            CheckKind::Tcp => {
                let maps = |task: &Task| {
                    matches!(task.driver, Driver::Docker | Driver::Qemu)
                        && task.config.ports.contains(&name)
                        && task.config.network_mode.as_deref() != Some("host")
                };
                Self::Tcp {
                    port: port()?,
                    is_proxied: mode != AddressMode::Driver && allocation.spec.group.tasks.iter().any(maps),
                }
            }
            CheckKind::Grpc => {
                Self::Grpc { port: port()?, tls, service: check.grpc_service.clone().unwrap_or_default() }
            }
            CheckKind::Script => {
                Self::script(host, allocation, task, (check.command.clone(), check.args.clone()), run, supplied)?
            }
        })
    }

    pub fn script(
        host: &Host,
        allocation: &Allocation,
        task: &Task,
        command_and_args: (Option<Text>, Vec<Text>),
        run: RunId,
        supplied: &Variables,
    ) -> Result<Self, String> {
        let mut task = task.clone();
        (task.config.command, task.config.args) = command_and_args;
        task.config.entrypoint = None;
        let spec = environment::run_spec(host, allocation, &task, supplied)?;
        let command =
            spec.task.config.command.iter().chain(&spec.task.config.args).map(|word| word.0.clone()).collect();
        Ok(Self::Script { run, spec: Box::new(spec), command })
    }

    /// Not every agent can end a command in a container.
    pub(super) fn outlives_its_caller(&self, host: &Host) -> bool {
        matches!(self, Self::Script { spec, .. } if spec.task.driver == Driver::Docker)
            && !host.drivers.docker.can_end_execs()
    }

    /// It has no deadline of its own. Dropping it gives the test up.
    pub async fn run(&self, host: &Host) -> Result<(), String> {
        match self {
            Self::Http { port, tls, request, reserved } => {
                request::check(connect(host, port).await?, tls.as_ref(), http::Request::clone(request), reserved).await
            }
            Self::Tcp { port, is_proxied } => {
                let mut stream = connect(host, port).await?;
                let is_closed =
                    *is_proxied && matches!(timeout(PROXY_CLOSES_WITHIN, stream.read_u8()).await, Ok(Err(_)));
                if is_closed {
                    Err(format!("nothing in the container takes connections from port {}", port.number))
                } else {
                    Ok(())
                }
            }
            Self::Grpc { port, tls, service } => {
                let stream = secured(connect(host, port).await?, tls.as_ref(), b"h2").await?;
                // A lone string and a lone number are the request and the answer, on the wire.
                match grpc::call(stream, "/grpc.health.v1.Health/Check", service.clone()).await {
                    Ok(SERVING) => Ok(()),
                    Ok(2) => Err("its status is NOT_SERVING".into()),
                    Ok(other) => Err(format!("its status is {other}, and not SERVING")),
                    Err(status) => Err(grpc::describe(&status)),
                }
            }
            Self::Script { run, spec, command } => {
                script(host, run.clone(), RunSpec::clone(spec), command.clone()).await
            }
        }
    }
}

/// A task may listen on loopback alone, or on the node's address alone, unless its port names a host network.
async fn connect(host: &Host, port: &Port) -> Result<TcpStream, String> {
    let (port, chosen) = match &port.container {
        Some(run) => {
            (port.number, Some(network::locate(host, run).await?.ok_or("its container has no address of its own")?))
        }
        None => (port.number, port.address),
    };
    let usual = [Some(Ipv4Addr::LOCALHOST.into()), host.addresses.advertised, Some(Ipv6Addr::LOCALHOST.into())];
    let addresses: Vec<IpAddr> = chosen.map_or_else(|| usual.into_iter().flatten().collect(), |address| vec![address]);
    let mut first_error = None;
    for address in addresses {
        match TcpStream::connect((address, port)).await {
            Ok(stream) => return Ok(stream),
            Err(error) => drop(first_error.get_or_insert(error.kind())),
        }
    }
    Err(format!("port {port}: {}", first_error.unwrap_or(std::io::ErrorKind::Other)))
}

pub(super) async fn secured(
    stream: TcpStream,
    settings: Option<&CheckTls>,
    protocol: &[u8],
) -> Result<impl AsyncRead + AsyncWrite + Send + Unpin + use<>, String> {
    let Some(CheckTls { server_name, skip_verify }) = settings else { return Ok(Either::Left(stream)) };
    let name = server_name.clone().or_else(|| Some(stream.peer_addr().ok()?.ip().to_string())).unwrap_or_default();
    let stream = tls::secure(stream, name, !skip_verify, protocol).await.map_err(|error| format!("TLS: {error}"))?;
    Ok(Either::Right(Box::new(stream)))
}

async fn script(host: &Host, run: RunId, spec: RunSpec, command: Vec<String>) -> Result<(), String> {
    let (output, mut frames) = mpsc::channel(1);
    let input = stream::iter([Frame::StdinClosed]).chain(stream::pending()).boxed();
    let (driver, terminal) =
        (host.drivers.get(spec.task.driver), Terminal { options: ExecOptions { command, tty: false }, input, output });
    let listen = async {
        let mut said = Vec::new();
        while let Some(Frame::Stdout(piece) | Frame::Stderr(piece)) = frames.recv().await {
            said.extend(piece.into_iter().take(KEPT_OUTPUT - said.len()));
        }
        String::from_utf8_lossy(&said).trim().to_owned()
    };
    match tokio::join!(driver.exec(run, spec, terminal), listen) {
        (Ok(0), _) => Ok(()),
        (Ok(code), said) if said.is_empty() => Err(format!("exited with code {code}")),
        (Ok(code), said) => Err(format!("exited with code {code}: {said}")),
        (Err(cause), _) => Err(cause),
    }
}
