"""Which network addresses a list of URLs from a stranger may lead to."""

from ipaddress import IPv4Address, IPv6Address, ip_address, ip_network

_HOLD_IPV4 = ip_network("::/96"), ip_network("::ffff:0:0/96"), ip_network("64:ff9b::/96")
_GLOBAL_IPV6 = ip_network("2000::/3")
_PROTOCOL_ASSIGNMENTS = ip_network("192.0.0.0/24"), ip_network("2001::/23")
_AZURE_HOST = ip_address("168.63.129.16")  # public by its number, but every Azure machine's own host


def is_public(address: str) -> bool:
    """Whether it is a plainly spelled address on the internet, and not a private, loopback or link-local one."""
    try:
        found = ip_address(address)
    except ValueError:
        return False
    if isinstance(found, IPv6Address):
        if found.sixtofour or any(found in network for network in _HOLD_IPV4):
            return is_public(str(found.sixtofour or IPv4Address(int(found) % 2**32)))
        if found not in _GLOBAL_IPV6:
            return False
    is_special = found.is_multicast or found == _AZURE_HOST or any(found in own for own in _PROTOCOL_ASSIGNMENTS)
    return found.is_global and not is_special
