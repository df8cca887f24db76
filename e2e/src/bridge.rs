//! A bridge and a range of addresses that the agents of one test or campaign have to themselves.

use std::path::Path;
use std::process::Command;

use crate::{Cluster, Ran, has, has_root, own_address};

const PLUGINS: &str = "/usr/lib/cni";

const REMOVE_BRIDGE: &str = r#"ip link delete "$0"
rm -rf "/run/drover/cni/$0" "/run/drover/cni/$0".*"#;
const REMOVE_RULES: &str = r#"for table in nat filter; do
    rules=$(iptables -w -t $table -S | grep -F -e "\"$0\\" -e " $1." -e " $0 ")
    printf '%s\n' "$rules" | sed -n 's/^-A //p' | while read -r rule; do eval "iptables -w -t $table -D $rule"; done
    for chain in $(printf '%s\n' "$rules" | grep -oE 'CNI-(DN-)?[0-9a-f]{20,}' | sort -u); do
        iptables -w -t $table -F "$chain" && iptables -w -t $table -X "$chain"
    done
done"#;

/// Dropping it removes the bridge and its leases, so it must outlive the cluster.
pub struct Bridge {
    pub name: String,
    /// The first three numbers of its addresses, from the range that is set aside for tests of networks.
    pub prefix: String,
    removes_rules: bool,
}

impl Bridge {
    /// For one test. It is `None` if the machine lacks what a bridge needs.
    pub fn create() -> Option<Self> {
        let [.., high, low] = own_address().octets();
        let (name, prefix) = (format!("drovert{high}x{low}"), format!("198.18.{low}"));
        let bridge = Self { name, prefix, removes_rules: false };
        (has_root() && has("the CNI plugins", Path::new(PLUGINS).exists())).then_some(bridge)
    }

    /// For a campaign or an upgrade. Dropping it also removes the rules whose records a fault has damaged.
    pub(crate) fn for_campaign() -> Self {
        let [.., high, low] = own_address().octets();
        // Two processes begin at different places in the range.
        let subnet = low.wrapping_add(std::process::id().to_le_bytes()[0]);
        Self { name: format!("droverc{high}x{low}"), prefix: format!("198.19.{subnet}"), removes_rules: true }
    }

    pub fn flags(&self) -> [String; 4] {
        ["--bridge-name".into(), self.name.clone(), "--bridge-subnet".into(), format!("{}.0/24", self.prefix)]
    }

    pub fn add_agent(&self, cluster: &mut Cluster, flags: &[&str]) {
        let own = self.flags();
        let own = own.iter().map(String::as_str).chain(["--cni-config-dir", "cni"]);
        cluster.add_agent("a", &Vec::from_iter(own.chain(flags.iter().copied())));
    }

    /// The leases, rules and interfaces of allocations.
    pub fn traces(&self) -> String {
        self.run(
            r#"ls "/run/drover/cni/$0" | grep -F "$1"; iptables-save | grep -F "$1."; ip -o link show master "$0""#,
        )
    }

    /// The script has the name as `$0` and the prefix as `$1`.
    fn run(&self, script: &str) -> String {
        Ran::of(Command::new("sh").args(["-c", script, &self.name, &self.prefix]), b"").stdout
    }
}

impl Drop for Bridge {
    fn drop(&mut self) {
        self.run(REMOVE_BRIDGE);
        if self.removes_rules {
            self.run(REMOVE_RULES);
        }
    }
}
