//! Lets an allocation's traffic through a host whose FORWARD policy is DROP, as Docker makes it.
//!
//! CNI's `firewall` plugin lets in only answers, and writes to one of the two backends of iptables, of which either can
//! drop a packet. The rules here are appended, so they take the place of the policy and of no administrator's rule. They
//! let in only what a published port has led to the allocation. Every function blocks.

use std::collections::HashSet;
use std::net::Ipv4Addr;
use std::process::Command;

use super::cni::converse;
use crate::environment::find_program;

const USUAL: &str = "iptables";
const LEGACY: &str = "iptables-legacy";

/// The FORWARD chain of one backend, as it was when it was listed.
pub(super) struct Chain {
    program: &'static str,
    /// As `iptables -S` prints them, with the policy.
    lines: HashSet<String>,
}

/// In the spelling of `iptables -S`, and without their verb.
fn rules(uid: &str, address: Ipv4Addr) -> [String; 2] {
    let end = format!("-m comment --comment drover-{uid} -j ACCEPT");
    [
        format!("FORWARD -d {address}/32 -m conntrack --ctstate RELATED,ESTABLISHED,DNAT {end}"),
        format!("FORWARD -s {address}/32 {end}"),
    ]
}

fn run(program: &str, args: &[&str], input: &str) -> Result<String, String> {
    let mut command = Command::new(find_program(program).ok_or_else(|| format!("it needs {program}"))?);
    command.env_clear().args(["-w", "10"]).args(args);
    match converse(command, input, u64::MAX) {
        Ok((true, said)) => Ok(said),
        Ok((false, cause)) => Err(format!("{program}: {cause:.400}")),
        Err(error) => Err(format!("{program}: {error}")),
    }
}

/// Of each backend that the host has.
pub(super) fn chains() -> impl Iterator<Item = Result<Chain, String>> {
    // Listing the legacy table would create it.
    let tables = std::fs::read_to_string("/proc/thread-self/net/ip_tables_names").unwrap_or_default();
    let has_legacy = tables.lines().any(|name| name == "filter");
    let programs = [USUAL, LEGACY, "iptables-nft"].into_iter().filter(move |it| *it != LEGACY || has_legacy);
    let mut seen = HashSet::new();
    programs.filter(move |it| find_program(it).is_some_and(|path| seen.insert(path.canonicalize().ok()))).filter_map(
        |program| {
            let listed = run(program, &["-S", "FORWARD"], "");
            let chain =
                listed.map(|text| Chain { program, lines: text.lines().map(|it| it.replace('"', "")).collect() });
            // The kernel may lack the other backend.
            (program == USUAL || chain.is_ok()).then_some(chain)
        },
    )
}

impl Chain {
    fn has(&self, rule: &str) -> bool {
        self.lines.contains(&format!("-A {rule}"))
    }

    /// The usual backend gets the rules whatever its policy, so that Docker may start later.
    pub fn lacks(&self, uid: &str, address: Ipv4Addr) -> bool {
        (self.program == USUAL || self.lines.contains("-P FORWARD DROP"))
            && !rules(uid, address).iter().all(|it| self.has(it))
    }

    fn change(&self, verb: &str, rules: impl Iterator<Item = String>) -> Result<(), String> {
        let lines = String::from_iter(rules.map(|rule| format!("{verb} {rule}\n")));
        if lines.is_empty() {
            return Ok(());
        }
        run(&format!("{}-restore", self.program), &["--noflush"], &format!("*filter\n{lines}COMMIT\n")).map(drop)
    }
}

/// It can be repeated.
pub(super) fn open(uid: &str, address: Ipv4Addr) -> Result<(), String> {
    chains().try_for_each(|chain| match chain? {
        chain if chain.lacks(uid, address) => {
            chain.change("-A", rules(uid, address).into_iter().filter(|it| !chain.has(it)))
        }
        _ => Ok(()),
    })
}

/// It can be repeated.
pub(super) fn close(uid: &str, address: Ipv4Addr) -> Result<(), String> {
    chains().try_for_each(|chain| {
        let chain = chain?;
        chain.change("-D", rules(uid, address).into_iter().filter(|it| chain.has(it)))
    })
}

/// CNI's plugins read the address from the namespace, so they leave these rules if that is gone. It can be repeated.
pub(super) fn end_masquerading(uid: &str) -> Result<(), String> {
    let (listed, mark) = (run(USUAL, &["-t", "nat", "-S"], "")?, format!(r#"id: \"{uid}\""#));
    let own = Vec::from_iter(listed.lines().filter(|it| it.contains(&mark)).filter_map(|it| it.strip_prefix("-A ")));
    if own.is_empty() {
        return Ok(());
    }
    let chains = own.iter().filter_map(|rule| rule.strip_prefix("POSTROUTING ")?.rsplit_once(" -j CNI-"));
    let removals = own.iter().map(|rule| format!("-D {rule}\n"));
    let lines = String::from_iter(removals.chain(chains.map(|(_, chain)| format!("-X CNI-{chain}\n"))));
    run(&format!("{USUAL}-restore"), &["--noflush"], &format!("*nat\n{lines}COMMIT\n")).map(drop)
}
