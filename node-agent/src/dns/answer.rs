//! The answer to one DNS query. No I/O.

use std::collections::{BTreeMap, BTreeSet};
use std::net::{IpAddr, SocketAddr};
use std::sync::Arc;

use drover_schemas::ServiceSpec;
use drover_schemas::names::DEFAULT_NAMESPACE;
use hickory_proto::op::{Edns, Message, MessageType, OpCode, Query, ResponseCode};
use hickory_proto::rr::rdata::{A, AAAA, SOA, SRV};
use hickory_proto::rr::{Name, RData, Record, RecordType};

const DOMAIN: &str = "drover";
/// A name in it that Drover does not have is forwarded, since a Consul may still run beside it.
const CONSUL: &str = "consul";
/// Nobody is to remember an instance that has gone.
const TTL: u32 = 0;
/// What fits in a datagram that is not split on its way.
const LARGEST_DATAGRAM: u16 = 1232;

/// By `NAMESPACE/NAME`.
pub(super) type Directory = BTreeMap<String, Arc<ServiceSpec>>;

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Transport {
    Udp,
    Tcp,
}

#[derive(Clone, Copy)]
pub(super) struct Asker<'a> {
    pub transport: Transport,
    pub may_forward: bool,
    /// That of this node.
    pub datacenter: &'a str,
}

pub(super) enum Outcome {
    Reply(Vec<u8>),
    /// The name is another server's. `failure` is the reply if none answers.
    Forward {
        failure: Vec<u8>,
    },
}

/// `None` for what is not a query.
pub(super) fn answer(bytes: &[u8], directory: Option<&Directory>, asker: Asker<'_>) -> Option<Outcome> {
    let Asker { transport, may_forward, datacenter } = asker;
    let asked = Message::from_vec(bytes).ok().filter(|it| it.metadata.message_type == MessageType::Query)?;
    let mut reply = Message::response(asked.metadata.id, asked.metadata.op_code);
    reply.metadata.recursion_desired = asked.metadata.recursion_desired;
    reply.metadata.recursion_available = may_forward;
    let found = match &asked.queries[..] {
        _ if asked.metadata.op_code != OpCode::Query => Err(ResponseCode::NotImp),
        [query] => resolve(reply.add_query(query.clone()).queries.first()?, directory, datacenter),
        _ => Err(ResponseCode::FormErr),
    };
    if asked.edns.is_some() {
        reply.set_edns(Edns::new().set_max_payload(LARGEST_DATAGRAM).clone());
    }
    let domain = asked.queries.first().map(|query| query.name.trim_to(1).to_lowercase()).unwrap_or_default();
    let is_consuls = domain.iter().eq([CONSUL.as_bytes()]);
    if may_forward && found.as_ref().is_err_and(|code| *code == ResponseCode::Refused || is_consuls) {
        reply.metadata.response_code = ResponseCode::ServFail;
        return Some(Outcome::Forward { failure: reply.to_vec().ok()? });
    }
    reply.metadata.authoritative = matches!(found, Ok(_) | Err(ResponseCode::NXDomain));
    reply.metadata.response_code = found.as_ref().err().copied().unwrap_or(ResponseCode::NoError);
    if reply.metadata.authoritative && !found.as_ref().is_ok_and(|records| !records.is_empty()) {
        reply.authorities.push(start_of_authority(domain));
    }
    let room = if transport == Transport::Udp { asked.max_payload().min(LARGEST_DATAGRAM) } else { u16::MAX };
    let mut records = found.unwrap_or_default();
    fastrand::shuffle(&mut records);
    loop {
        reply.answers = records.iter().map(|(answer, _)| answer.clone()).collect();
        let addresses = records.iter().filter_map(|(_, address)| address.as_ref()).map(|it| (&it.name, it));
        reply.additionals = BTreeMap::from_iter(addresses).into_values().cloned().collect();
        // The encoder leaves out what exceeds the largest message, and flags that.
        let is_whole =
            |bytes: &Vec<u8>| bytes.len() <= room.into() && (transport == Transport::Udp || bytes[2] & 2 == 0);
        if let Some(bytes) = reply.to_vec().ok().filter(is_whole) {
            return Some(Outcome::Reply(bytes));
        }
        // A smaller, random choice, with which a client that cannot ask again over TCP gets by.
        records.truncate(records.len().checked_sub(1)? * 3 / 4);
        reply.metadata.truncation = transport == Transport::Udp;
    }
}

/// It tells a resolver for how long it may remember that a name has no answer, which is not at all.
fn start_of_authority(domain: Name) -> Record {
    let below = |label: &str| domain.prepend_label(label).unwrap_or_default();
    let data = SOA::new(below("ns"), below("hostmaster"), 1, 3600, 600, 86400, TTL);
    Record::from_rdata(domain, TTL, RData::SOA(data))
}

/// Each answer, with the address of its target if it has one.
fn resolve(
    query: &Query,
    directory: Option<&Directory>,
    datacenter: &str,
) -> Result<Vec<(Record, Option<Record>)>, ResponseCode> {
    let labels: Vec<String> = query.name.iter().map(|label| String::from_utf8_lossy(label).to_lowercase()).collect();
    let labels: Vec<&str> = labels.iter().map(String::as_str).collect();
    let endpoints = match &labels[..] {
        [before @ .., "service", place, CONSUL] if !before.is_empty() && place.eq_ignore_ascii_case(datacenter) => {
            instances(before, DEFAULT_NAMESPACE, directory)?
        }
        [before @ .., "service", namespace, DOMAIN | CONSUL] if !before.is_empty() => {
            instances(before, namespace, directory)?
        }
        [before @ .., "service", DOMAIN | CONSUL] if !before.is_empty() => {
            instances(before, DEFAULT_NAMESPACE, directory)?
        }
        [DOMAIN] if query.query_type == RecordType::SOA => {
            return Ok(vec![(start_of_authority(query.name.clone()), None)]);
        }
        [digits, "addr", DOMAIN] => [SocketAddr::new(address_of(digits).ok_or(ResponseCode::NXDomain)?, 0)].into(),
        // A resolver that asks label by label would take NXDOMAIN for all that is below.
        [DOMAIN] | [_, DOMAIN] | ["service", _, DOMAIN] | ["service", CONSUL] => BTreeSet::new(),
        [.., DOMAIN] => return Err(ResponseCode::NXDomain),
        _ => return Err(ResponseCode::Refused),
    };
    if query.query_type == RecordType::SRV {
        let with_target = |endpoint: SocketAddr| {
            let digits = match endpoint.ip() {
                IpAddr::V4(v4) => hex::encode(v4.octets()),
                IpAddr::V6(v6) => hex::encode(v6.octets()),
            };
            let target = Name::from_ascii(format!("{digits}.addr.{DOMAIN}.")).ok()?;
            let location = RData::SRV(SRV::new(1, 1, endpoint.port(), target.clone()));
            Some((Record::from_rdata(query.name.clone(), TTL, location), Some(address_record(target, endpoint.ip()))))
        };
        return Ok(endpoints.into_iter().filter(|endpoint| endpoint.port() != 0).filter_map(with_target).collect());
    }
    let addresses: BTreeSet<IpAddr> = endpoints.iter().map(SocketAddr::ip).collect();
    let records = addresses.into_iter().map(|address| address_record(query.name.clone(), address));
    Ok(records
        .filter(|it| [it.record_type(), RecordType::ANY].contains(&query.query_type))
        .map(|it| (it, None))
        .collect())
}

/// `labels` are `NAME`, `TAG.NAME`, or `_NAME._tcp` as in RFC 2782.
fn instances(
    labels: &[&str],
    namespace: &str,
    directory: Option<&Directory>,
) -> Result<BTreeSet<SocketAddr>, ResponseCode> {
    let (tag, name) = match labels {
        [name, "_tcp" | "_udp"] => (String::new(), name.trim_start_matches('_')),
        [name, tag] if let Some((name, tag)) = name.strip_prefix('_').zip(tag.strip_prefix('_')) => (tag.into(), name),
        [tag @ .., name] => (tag.join("."), *name),
        [] => return Err(ResponseCode::NXDomain),
    };
    // As a job file's names are spelled.
    let name = name.replace('_', "-");
    let service =
        directory.ok_or(ResponseCode::ServFail)?.get(&format!("{namespace}/{name}")).ok_or(ResponseCode::NXDomain)?;
    let sets =
        service.sets.iter().filter(|set| tag.is_empty() || set.tags.iter().any(|it| it.eq_ignore_ascii_case(&tag)));
    Ok(sets.flat_map(|set| set.instances()).filter(|it| it.is_healthy).map(|it| it.endpoint).collect())
}

fn address_of(digits: &str) -> Option<IpAddr> {
    let bytes = hex::decode(digits).ok()?;
    <[u8; 4]>::try_from(&*bytes).map(IpAddr::from).or_else(|_| <[u8; 16]>::try_from(&*bytes).map(IpAddr::from)).ok()
}

fn address_record(name: Name, address: IpAddr) -> Record {
    let data = match address {
        IpAddr::V4(v4) => RData::A(A(v4)),
        IpAddr::V6(v6) => RData::AAAA(AAAA(v6)),
    };
    Record::from_rdata(name, TTL, data)
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn directory() -> Directory {
        let many: Vec<String> = (0..2000).map(|n| format!("10.1.{}.{}:80", n / 250, n % 250)).collect();
        serde_json::from_value(json!({
            "default/web": {"sets": [
                {"tags": ["v1.2"], "healthy": {"a": ["10.0.0.1:1", "10.0.0.1:2"]}, "unhealthy": {"c": ["10.0.0.3:3"]}},
                {"healthy": {"b": ["[fd00::2]:2"]}},
            ]},
            "team/big": {"sets": [{"healthy": {"a": many}}]},
        }))
        .unwrap()
    }

    fn query(name: &str, kind: RecordType) -> Vec<u8> {
        Message::query().add_query(Query::query(Name::from_ascii(name).unwrap(), kind)).to_vec().unwrap()
    }

    fn ask(name: &str, kind: RecordType, transport: Transport) -> Message {
        let asker = Asker { transport, may_forward: false, datacenter: "dc1" };
        let Some(Outcome::Reply(reply)) = answer(&query(name, kind), Some(&directory()), asker) else {
            panic!("{name}")
        };
        Message::from_vec(&reply).unwrap()
    }

    const LOCAL: Asker<'_> = Asker { transport: Transport::Udp, may_forward: true, datacenter: "dc1" };

    #[test]
    fn only_names_that_are_not_drovers_are_forwarded() {
        for (name, expected) in [
            ("example.org.", true),
            ("none.service.consul.", true),
            ("web.service.dc2.consul.", true),
            ("web.service.consul.", false),
            ("none.service.drover.", false),
        ] {
            let outcome = answer(&query(name, RecordType::A), Some(&directory()), LOCAL);
            assert_eq!(matches!(outcome, Some(Outcome::Forward { .. })), expected, "{name}");
        }
    }

    #[test]
    fn names_lead_to_healthy_instances_and_others_are_refused() {
        use RecordType::{A, AAAA, SRV};
        use ResponseCode::{NXDomain, NoError, Refused};
        for (name, kind, code, expected) in [
            ("WEB.service.drover.", A, NoError, "10.0.0.1"),
            ("web.service.default.drover.", AAAA, NoError, "fd00::2"),
            ("v1.2.web.service.drover.", SRV, NoError, "1 1 1 0a000001.addr.drover.,1 1 2 0a000001.addr.drover."),
            ("_web._tcp.service.drover.", AAAA, NoError, "fd00::2"),
            ("0a000001.addr.drover.", A, NoError, "10.0.0.1"),
            ("other.web.service.drover.", A, NoError, ""),
            ("service.team.drover.", A, NoError, ""),
            ("web.service.team.drover.", A, NXDomain, ""),
            ("v1.2.web.service.dc1.consul.", A, NoError, "10.0.0.1"),
            ("none.service.consul.", A, NXDomain, ""),
            ("example.org.", A, Refused, ""),
        ] {
            let reply = ask(name, kind, Transport::Udp);
            let found: BTreeSet<String> = reply.answers.iter().map(|record| record.data.to_string()).collect();
            assert_eq!((reply.metadata.response_code, &*Vec::from_iter(found).join(",")), (code, expected), "{name}");
            assert_eq!(reply.authorities.len(), usize::from(expected.is_empty() && code != Refused), "{name}");
        }
    }

    #[test]
    fn a_large_service_is_cut_to_what_the_transport_carries() {
        let [small, large] =
            [Transport::Udp, Transport::Tcp].map(|it| ask("big.service.team.drover.", RecordType::A, it));
        assert!(small.metadata.truncation && (10..32).contains(&small.answers.len()));
        // The encoder compresses only the first names, so not all 2,000 fit in 64 KiB.
        assert!(!large.metadata.truncation && large.answers.len() > 1000);
        let located = ask("big.service.team.drover.", RecordType::SRV, Transport::Tcp);
        assert!(
            !located.metadata.truncation
                && located.answers.len() > 500
                && located.additionals.len() == located.answers.len()
        );
    }

    #[test]
    fn no_garbled_query_panics() {
        let (mut random, directory) = (fastrand::Rng::with_seed(1), directory());
        let answered = (0..5000).filter_map(|_| {
            let mut bytes = query("v1.2.web.service.drover.", RecordType::SRV);
            for _ in 0..random.usize(1..4) {
                let at = random.usize(..bytes.len());
                bytes[at] = random.u8(..);
            }
            answer(&bytes, Some(&directory), LOCAL)
        });
        assert!(answered.count() > 1000);
    }
}
