//! Members in containers, on a network of their own.
//!
//! The image holds the running binary and little else. The host's programs and libraries are mounted read-only, which
//! gives the binary what it was linked with and gives jobs the commands that they would have on the host.

use std::ffi::OsStr;
use std::net::Ipv4Addr;
use std::os::unix::fs::symlink;
use std::os::unix::process::CommandExt;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, bail};
use nix::sys::signal::Signal;
use nix::unistd::{getegid, geteuid};

use crate::init;
use crate::launch::Invocation;
use crate::record::{Member, Port, Record, Role};

const SYSTEM_DIRS: [&str; 8] =
    ["/usr", "/bin", "/sbin", "/lib", "/lib32", "/lib64", "/etc/alternatives", "/etc/ssl/certs"];
/// Copied, where the host has them.
const SYSTEM_FILES: [&str; 3] = ["/etc/passwd", "/etc/group", "/etc/ld.so.cache"];
const NETWORK_ATTEMPTS: usize = 10;
const DROVER: &str = "/drover";
const ETCD: &str = "/etcd";
const CLUSTER_DIR: &str = "/cluster";

fn docker(args: &[impl AsRef<OsStr>]) -> Result<String> {
    output_of(Command::new("docker").args(args).stdin(Stdio::null()))
}

fn output_of(command: &mut Command) -> Result<String> {
    // Or else Ctrl-C would end it, and the engine would finish its work after the tidying up.
    let output = command.process_group(0).output().context("cannot run docker")?;
    if !output.status.success() {
        let complaint = String::from_utf8_lossy(&output.stderr);
        bail!("docker: {}", complaint.lines().find(|line| !line.is_empty()).unwrap_or("it failed"));
    }
    Ok(String::from_utf8_lossy(&output.stdout).trim().to_owned())
}

/// The name of its image and of its network, and the beginning of its containers'.
fn prefix(record: &Record) -> String {
    format!("drover-cluster-{}", record.id)
}

fn container(record: &Record, member: &Member) -> String {
    format!("{}-{}", prefix(record), member.name)
}

fn label(record: &Record) -> String {
    format!("drover.dev/local-cluster={}", record.id)
}

pub(crate) fn check() -> Result<()> {
    docker(&["version", "--format", "{{.Server.Version}}"])
        .map(drop)
        .context("the provider docker needs a running Docker Engine")
}

pub(crate) fn prepare(record: &Record, dir: &Path, drover: &Path) -> Result<()> {
    let root = dir.join("image.root");
    std::fs::create_dir_all(root.join("etc/ssl"))?;
    SYSTEM_FILES.into_iter().for_each(|name| drop(std::fs::copy(name, root.join(&name[1..]))));
    std::fs::create_dir(root.join("tmp"))?;
    std::fs::set_permissions(root.join("tmp"), std::os::unix::fs::PermissionsExt::from_mode(0o1777))?;
    std::fs::copy(drover, root.join(&DROVER[1..])).with_context(|| format!("cannot copy {}", drover.display()))?;
    for (name, target) in SYSTEM_DIRS.into_iter().filter_map(|name| Some((name, std::fs::read_link(name).ok()?))) {
        symlink(target, root.join(&name[1..]))?;
    }
    let tar = Command::new("tar")
        .args(["--create", "--owner=0", "--group=0", "."])
        .current_dir(&root)
        .process_group(0)
        .stdin(Stdio::null())
        .stdout(Stdio::piped())
        .spawn();
    let mut tar = tar.context("cannot run tar")?;
    let archive = tar.stdout.take().context("tar has no output")?;
    let imported = output_of(
        Command::new("docker")
            .args(["import", "--change", &format!("LABEL {}", label(record)), "-", &prefix(record)])
            .stdin(archive),
    );
    let is_whole = tar.wait()?.success();
    imported.and_then(|_| is_whole.then_some(()).context("tar has failed")).context("cannot build the image")?;
    std::fs::remove_dir_all(root)?;
    // Another network can take the subnet between the two steps.
    (1..NETWORK_ATTEMPTS).fold(create_network(record), |outcome, _| outcome.or_else(|_| create_network(record)))
}

/// Docker gives fixed addresses only in a subnet that it was told, so it is first asked for a free one.
fn create_network(record: &Record) -> Result<()> {
    let create = |flags: &[&str]| {
        docker(&[&["network", "create", "--label", &label(record)], flags, &[&prefix(record)]].concat()).map(drop)
    };
    let (first, bits) = create(&[]).and_then(|()| subnet(record))?;
    docker(&["network", "rm", &prefix(record)])?;
    create(&[&format!("--subnet={first}/{bits}")])
}

fn subnet(record: &Record) -> Result<(Ipv4Addr, String)> {
    let all =
        docker(&["network", "inspect", "--format", "{{range .IPAM.Config}}{{.Subnet}} {{end}}", &prefix(record)])?;
    let parse = |(first, bits): (&str, &str)| Some((first.parse().ok()?, bits.to_owned()));
    all.split(' ').find_map(|subnet| parse(subnet.split_once('/')?)).context("the network has no IPv4 subnet")
}

/// A node's Node and its allocations name its address, so that stays the same over cuts and restarts.
fn address_flag(record: &Record, member: &Member) -> Result<String> {
    Ok(format!("--ip={}", Ipv4Addr::from_bits(subnet(record)?.0.to_bits() | u32::from(member.number))))
}

/// A container that still runs is told to start its program again.
pub(crate) fn start(record: &Record, member: &Member, invocation: &Invocation, dir: &Path) -> Result<()> {
    let name = container(record, member);
    if is_running(record, member) {
        return docker(&["kill", "--signal", init::START.as_str(), &name]).map(drop);
    }
    remove(record, member)?;
    // Its fields are those of a line of CSV.
    let mount = |from: &Path, to: &str, mode: &str| {
        format!("--mount=type=bind,\"source={}\",target={to}{mode}", from.display().to_string().replace('"', "\"\""))
    };
    let mut args = vec![
        "run".into(),
        "--detach".into(),
        "--pull=never".into(),
        format!("--name={name}"),
        format!("--hostname={}", member.name),
        format!("--label={}", label(record)),
        format!("--network={}", prefix(record)),
        format!("--network-alias={}", member.name),
        address_flag(record, member)?,
        format!("--user={}:{}", geteuid(), getegid()),
        format!("--workdir={CLUSTER_DIR}"),
        "--env=NO_PROXY=*".into(),
        mount(dir, CLUSTER_DIR, ""),
    ];
    let is_folder = |name: &&str| Path::new(name).symlink_metadata().is_ok_and(|found| found.is_dir());
    args.extend(SYSTEM_DIRS.into_iter().filter(is_folder).map(|name| mount(name.as_ref(), name, ",readonly")));
    args.extend(invocation.env.iter().map(|(name, value)| format!("--env={name}={value}")));
    let address = record.address(member.number, Port::Own);
    match member.role {
        Role::Etcd => args.push(mount(&invocation.program, ETCD, ",readonly")),
        Role::Server => args.push(format!("--publish={address}:{}", address.port())),
        Role::Node => {}
    }
    let (log, program) = (format!("{}.log", member.name), if member.role == Role::Etcd { ETCD } else { DROVER });
    args.extend([&prefix(record), DROVER, init::SUBCOMMAND, &log, program].map(String::from));
    args.extend(invocation.args.clone());
    docker(&args)?;
    if record.is_cut_off(&member.name) { set_connected(record, member, false) } else { Ok(()) }
}

pub(crate) fn is_running(record: &Record, member: &Member) -> bool {
    docker(&["inspect", "--format", "{{.State.Running}}", &container(record, member)])
        .is_ok_and(|answer| answer == "true")
}

/// Empty while it has none.
pub(crate) fn address(record: &Record, member: &Member) -> String {
    let format = "{{range .NetworkSettings.Networks}}{{.IPAddress}}{{end}}";
    docker(&["inspect", "--format", format, &container(record, member)]).unwrap_or_default()
}

pub(crate) fn signal(record: &Record, member: &Member, signal: Signal) -> Result<()> {
    if is_running(record, member) {
        docker(&["kill", "--signal", init::order_for(signal).as_str(), &container(record, member)])?;
    }
    Ok(())
}

pub(crate) fn set_connected(record: &Record, member: &Member, is_connected: bool) -> Result<()> {
    if is_running(record, member) && address(record, member).is_empty() == is_connected {
        let address = address_flag(record, member)?;
        let change: &[&str] =
            if is_connected { &["connect", "--alias", &member.name, &address] } else { &["disconnect"] };
        docker(&[&["network"], change, &[&prefix(record), &container(record, member)]].concat())?;
    }
    Ok(())
}

pub(crate) fn remove(record: &Record, member: &Member) -> Result<()> {
    remove_found(&["ps", "--all"], &format!("name=^{}$", container(record, member)), &["rm", "--force", "--volumes"])
}

pub(crate) fn remove_labelled(label: &str) -> Result<()> {
    remove_found(&["ps", "--all"], &format!("label={label}"), &["rm", "--force", "--volumes"])
}

pub(crate) fn remove_all(record: &Record) -> Result<()> {
    let filter = format!("label={}", label(record));
    remove_labelled(&label(record))?;
    remove_found(&["network", "ls"], &filter, &["network", "rm"])?;
    remove_found(&["image", "ls"], &filter, &["image", "rm", "--force"])
}

fn remove_found(list: &[&str], filter: &str, remove: &[&str]) -> Result<()> {
    let found = docker(&[list, &["--quiet", "--filter", filter]].concat())?;
    if !found.is_empty() {
        docker(&[remove, &found.lines().collect::<Vec<_>>()].concat())?;
    }
    Ok(())
}
