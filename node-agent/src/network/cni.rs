//! Calls CNI plugins, as the specification has a runtime do it. Every call blocks, up to a deadline.

use std::fs::File;
use std::io::{Read, Seek, Write};
use std::net::{IpAddr, Ipv4Addr};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::{Duration, Instant};

use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};

use crate::environment::DEFAULT_PATH;

const ANSWER_WITHIN: Duration = Duration::from_secs(30);
const TURN_WITHIN: Duration = Duration::from_secs(10);
const LOOK_EVERY: Duration = Duration::from_millis(5);
const LONGEST_ANSWER: u64 = 1 << 20;
/// What the agents of one machine share. A boot clears it.
pub(super) const SHARED_DIR: &str = "/run/drover/cni";
const INTERFACE: &str = "eth0";

/// A network's configuration.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct List {
    pub name: String,
    pub cni_version: String,
    pub plugins: Vec<Map<String, Value>>,
}

/// One namespace's place in one network. It is stored, since leaving takes all that joining was given.
#[derive(Clone, Serialize, Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Attachment {
    pub list: List,
    pub plugin_dirs: Vec<PathBuf>,
    pub container: String,
    pub args: String,
    pub port_mappings: Vec<Value>,
    /// Of the last plugin, once all have answered.
    pub result: Option<Value>,
}

impl List {
    /// Takes a list, or the configuration of a single plugin.
    pub fn read(text: &[u8]) -> Result<Self, String> {
        let mut fields: Map<String, Value> = serde_json::from_slice(text).map_err(|error| error.to_string())?;
        if !fields.contains_key("plugins") {
            fields.insert("plugins".into(), json!([fields]));
        }
        serde_json::from_value(fields.into()).map_err(|error| error.to_string())
    }

    /// Whether each plugin that it needs is installed.
    pub fn check(&self, dirs: &[PathBuf]) -> Result<(), String> {
        let of_addresses = self.plugins.iter().filter_map(|plugin| plugin.get("ipam")?.get("type"));
        let mut kinds =
            self.plugins.iter().map(|plugin| plugin.get("type").unwrap_or(&Value::Null)).chain(of_addresses);
        kinds.try_for_each(|kind| find(kind, dirs).map(drop))
    }
}

fn find(kind: &Value, dirs: &[PathBuf]) -> Result<PathBuf, String> {
    let name = kind.as_str().filter(|name| !name.contains('/')).ok_or("a plugin has no valid type")?;
    let missing =
        || format!("the CNI plugin {name} is not in --cni-path; Debian has it in containernetworking-plugins");
    dirs.iter().map(|dir| dir.join(name)).find(|path| path.is_file()).ok_or_else(missing)
}

impl Attachment {
    pub fn add(&mut self, namespace: &Path) -> Result<(), String> {
        let first = FirstJoin::await_turn(self);
        let step = |before: Option<Value>, plugin| self.call("ADD", plugin, Some(namespace), before.as_ref()).map(Some);
        self.result = self.list.plugins.iter().try_fold(None, step)?;
        first.into_iter().for_each(FirstJoin::succeed);
        Ok(())
    }

    /// It can be repeated. It stops at a failure, so that an address is not free while a rule still names it.
    pub fn delete(&self, namespace: Option<&Path>, has_address: bool) -> Result<(), String> {
        // After a boot, the address in it may be another's, and plugins would remove that one's rules.
        let result = self.result.as_ref().filter(|_| has_address);
        self.list.plugins.iter().rev().try_for_each(|plugin| self.call("DEL", plugin, namespace, result).map(drop))
    }

    pub fn address(&self) -> Option<IpAddr> {
        let listed = self.result.as_ref()?["ips"].as_array()?.iter();
        listed.filter_map(|it| it["address"].as_str()?.split('/').next()?.parse().ok()).min()
    }

    pub fn masquerades(&self) -> bool {
        self.list.plugins.iter().any(|plugin| plugin.get("ipMasq").and_then(Value::as_bool) == Some(true))
    }

    pub fn hides_host(&self) -> bool {
        self.list.plugins.iter().filter_map(|plugin| plugin.get("type")?.as_str()).any(super::hides_host)
    }

    /// Its address, if its network is one whose traffic the host's firewall is to let through.
    pub fn forwarded(&self) -> Option<Ipv4Addr> {
        let is_wanted = self.list.plugins.iter().any(|plugin| plugin.get("type").is_some_and(|it| it == "firewall"));
        self.address().and_then(|address| match address {
            IpAddr::V4(address) if is_wanted => Some(address),
            _ => None,
        })
    }

    fn call(
        &self,
        verb: &str,
        plugin: &Map<String, Value>,
        namespace: Option<&Path>,
        before: Option<&Value>,
    ) -> Result<Value, String> {
        let mut request = Value::from(plugin.clone());
        (request["name"], request["cniVersion"]) = (json!(self.list.name), json!(self.list.cni_version));
        if request["capabilities"]["portMappings"] == true {
            request["runtimeConfig"] = json!({"portMappings": self.port_mappings});
        }
        before.into_iter().for_each(|result| request["prevResult"] = result.clone());
        let mut command = Command::new(find(&request["type"], &self.plugin_dirs)?);
        let fixed = [("CNI_COMMAND", verb), ("CNI_IFNAME", INTERFACE), ("PATH", DEFAULT_PATH)];
        command.env_clear().envs(fixed).env("CNI_CONTAINERID", &self.container).env("CNI_ARGS", &self.args);
        command.env("CNI_NETNS", namespace.unwrap_or("".as_ref()));
        command.env("CNI_PATH", std::env::join_paths(&self.plugin_dirs).map_err(|error| error.to_string())?);
        let failed = |cause: String| format!("the CNI plugin {}: {cause:.400}", request["type"]);
        let (succeeded, said) =
            converse(command, &request.to_string(), LONGEST_ANSWER).map_err(|error| failed(error.to_string()))?;
        let answer: Value = serde_json::from_str(&said).unwrap_or_default();
        let explained = ["msg", "details"].into_iter().filter_map(|field| answer[field].as_str());
        let explained = Vec::from_iter(explained).join(": ");
        if succeeded { Ok(answer) } else { Err(failed(if explained.is_empty() { said } else { explained })) }
    }
}

/// Plugins make the host's shared chains and bridges as they need them, and fail when two do so at once. So the first joins
/// of each kind after a boot take turns, among all the agents of a machine.
struct FirstJoin {
    _lock: File,
    marker: PathBuf,
}

impl FirstJoin {
    /// A join that hangs holds the others back only for a while.
    fn await_turn(Attachment { list, port_mappings, .. }: &Attachment) -> Option<Self> {
        let (folder, deadline) = (Path::new(SHARED_DIR), Instant::now() + TURN_WITHIN);
        let marker =
            folder.join(format!("{}.{}", list.name, if port_mappings.is_empty() { "joined" } else { "mapped" }));
        let lock = std::fs::create_dir_all(folder).and_then(|()| File::open(folder)).ok()?;
        while !marker.exists() && Instant::now() < deadline {
            if lock.try_lock().is_ok() {
                return Some(Self { _lock: lock, marker });
            }
            std::thread::sleep(LOOK_EVERY);
        }
        None
    }

    fn succeed(self) {
        let _ = File::create(self.marker);
    }
}

/// Through files in memory, so that a plugin which neither reads nor ends cannot hold the caller.
pub(super) fn converse(mut command: Command, request: &str, longest_answer: u64) -> std::io::Result<(bool, String)> {
    let file = || memfd_create("cni", MFdFlags::MFD_CLOEXEC).map(File::from);
    let (mut input, mut output) = (file()?, file()?);
    input.write_all(request.as_bytes()).and_then(|()| input.rewind())?;
    command.stdin(input).stdout(output.try_clone()?).stderr(Stdio::null()).process_group(0);
    let (mut child, deadline) = (command.spawn()?, Instant::now() + ANSWER_WITHIN);
    let status = loop {
        match child.try_wait()? {
            Some(status) => break status,
            None if Instant::now() < deadline => std::thread::sleep(LOOK_EVERY),
            None => {
                let _ = killpg(Pid::from_raw(child.id().cast_signed()), Signal::SIGKILL);
                child.wait()?;
                return Err(std::io::Error::other(format!("no answer within {ANSWER_WITHIN:?}")));
            }
        }
    };
    output.rewind()?;
    let said = std::io::read_to_string(output.take(longest_answer))?;
    Ok((status.success(), if said.is_empty() && !status.success() { status.to_string() } else { said }))
}
