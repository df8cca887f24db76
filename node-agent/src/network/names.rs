//! The files by which a task in its group's network finds names. The host's would name a resolver on another loopback.

use std::fmt::Write;
use std::net::{IpAddr, SocketAddr};

use drover_schemas::{Dns, TaskConfig, Text};

use crate::dns;

/// A container's own settings come before its group's. It reads the host's files, so it may block.
/// `source` is the address from which the task reaches its host, if it does.
pub(super) fn resolver(
    group: &Dns,
    config: &TaskConfig,
    agents: &[SocketAddr],
    source: Option<IpAddr>,
) -> std::io::Result<String> {
    let of_host = std::fs::read_to_string("/etc/resolv.conf").unwrap_or_default();
    let choose = |own: &[Text], shared: &[Text]| {
        let given = [own, shared].into_iter().find(|it| !it.is_empty())?;
        Some(given.iter().flat_map(|text| text.split_whitespace()).map(String::from).collect::<Vec<_>>())
    };
    let servers =
        choose(&config.dns_servers, &group.servers).map_or_else(|| dns::reachable_resolvers(agents, source), Ok)?;
    let mut text: String = servers.iter().map(|server| format!("nameserver {server}\n")).collect();
    for (keyword, given) in [
        ("search", choose(&config.dns_search_domains, &group.searches)),
        ("options", choose(&config.dns_options, &group.options)),
    ] {
        let inherited = || of_host.lines().rfind(|line| line.starts_with(keyword)).map(String::from);
        if let Some(line) = given.map(|words| format!("{keyword} {}", words.join(" "))).or_else(inherited) {
            let _ = writeln!(text, "{line}");
        }
    }
    Ok(text)
}

pub(super) fn hosts(hostname: &str, address: Option<IpAddr>, extra: &[Text]) -> String {
    let own = address.unwrap_or([127, 0, 1, 1].into());
    let mut text = format!("127.0.0.1 localhost\n::1 localhost ip6-localhost ip6-loopback\n{own} {hostname}\n");
    for (name, address) in extra.iter().filter_map(|entry| entry.split_once(':')) {
        let _ = writeln!(text, "{address} {name}");
    }
    text
}
