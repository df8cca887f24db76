//! Functions of address ranges, in IPv4 and IPv6.

use std::net::{IpAddr, Ipv4Addr, Ipv6Addr};

use num_bigint::BigInt;
use num_traits::{One, Signed, ToPrimitive};

use super::{Arguments, Function, MANY, count, function};
use crate::language::limits::Outcome;
use crate::language::value::Value;

pub const FUNCTIONS: &[Function] = &[
    function("cidrhost", 2..=2, host),
    function("cidrnetmask", 1..=1, mask),
    function("cidrsubnet", 3..=3, subnet),
    function("cidrsubnets", 1..=MANY, subnets),
];

/// Addresses are unbounded numbers here, because the size of `::/0` does not fit in 128 bits.
struct Network {
    first: BigInt,
    prefix: usize,
    /// 32 or 128.
    bits: usize,
}

impl Network {
    fn from_value(value: &Value) -> Outcome<Self> {
        let parse = |text: &str| {
            let (address, prefix) = text.split_once('/')?;
            let (address, bits) = match address.parse().ok()? {
                IpAddr::V4(address) => (BigInt::from(address.to_bits()), 32usize),
                IpAddr::V6(address) => (BigInt::from(address.to_bits()), 128),
            };
            let prefix = prefix.parse().ok()?;
            let free = bits.checked_sub(prefix)?;
            Some(Self { first: address >> free << free, prefix, bits })
        };
        Ok(parse(&value.to_text()?).ok_or("expected a range such as 10.0.0.0/16")?)
    }

    fn size(&self) -> BigInt {
        BigInt::one() << (self.bits - self.prefix)
    }

    fn address(&self, number: &BigInt) -> String {
        let number = number.to_u128().unwrap_or_default();
        if self.bits == 32 {
            Ipv4Addr::from_bits(number as u32).to_string()
        } else {
            Ipv6Addr::from_bits(number).to_string()
        }
    }

    /// The first of the subnets whose prefix is longer by `more` bits.
    fn narrowed(&self, more: usize) -> Outcome<Self> {
        let prefix = self.prefix.checked_add(more).filter(|prefix| *prefix <= self.bits);
        let prefix = prefix.ok_or_else(|| format!("a /{} has no room for {more} more bits", self.prefix))?;
        Ok(Self { first: self.first.clone(), prefix, bits: self.bits })
    }

    /// The range of `subnet`'s size that starts `offset` addresses into this one.
    fn part(&self, subnet: &Self, offset: &BigInt) -> Outcome<Value> {
        if offset.is_negative() || *offset >= self.size() {
            return Err(format!("a /{} has no room for that /{}", self.prefix, subnet.prefix).into());
        }
        Ok(format!("{}/{}", self.address(&(&self.first + offset)), subnet.prefix).into())
    }
}

/// A negative number counts from the end.
fn host(given: &Arguments) -> Outcome<Value> {
    let (network, number) = (given.get(0, Network::from_value)?, given.number(1)?);
    let offset = number.to_whole()? + if number.exact().is_negative() { network.size() } else { BigInt::ZERO };
    if offset.is_negative() || offset >= network.size() {
        return Err(format!("a /{} has no host {number}", network.prefix).into());
    }
    Ok(network.address(&(&network.first + offset)).into())
}

fn mask(given: &Arguments) -> Outcome<Value> {
    let network = given.get(0, Network::from_value)?;
    Ok(network.address(&((BigInt::one() << network.bits) - network.size())).into())
}

fn subnet(given: &Arguments) -> Outcome<Value> {
    let network = given.get(0, Network::from_value)?;
    let subnet = network.narrowed(given.count(1)?)?;
    network.part(&subnet, &(given.number(2)?.to_whole()? * subnet.size()))
}

/// One after another, each starting at a multiple of its size.
fn subnets(given: &Arguments) -> Outcome<Value> {
    let network = given.get(0, Network::from_value)?;
    let (mut ranges, mut used) = (Vec::new(), BigInt::ZERO);
    for more in given.from(1, count)? {
        if more == 0 {
            return Err("each subnet needs at least one more bit".into());
        }
        let subnet = network.narrowed(more)?;
        let offset = (used + subnet.size() - 1u8) / subnet.size() * subnet.size();
        ranges.push(network.part(&subnet, &offset)?);
        used = offset + subnet.size();
    }
    Value::list(ranges)
}
