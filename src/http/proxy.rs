//! Chooses the proxy for a request, as Python's clients do.
//!
//! ureq's own choice is not used: it would send an `http://` endpoint on the local network through
//! `HTTPS_PROXY`, and knows neither spaces, ports, subdomains nor address ranges in `NO_PROXY`.

use std::net::IpAddr;

use ipnet::IpNet;
use ureq::Proxy;
use ureq::http::Uri;
use ureq::http::uri::Authority;

#[derive(Debug)]
pub struct ProxyRules {
    http: Option<ProxySetting>,
    https: Option<ProxySetting>,
    /// Domains, addresses and address ranges that are reached directly, between commas or spaces.
    exceptions: String,
}

#[derive(Clone, Debug)]
enum ProxySetting {
    Valid(Proxy),
    /// An error only for the requests that would use it. Its text may hold a password.
    Invalid {
        variable: &'static str,
    },
}

impl ProxyRules {
    pub fn from_environment() -> Self {
        Self::from_variables(|name| std::env::var(name).ok())
    }

    /// A name in lower case wins over that in upper case, even if its value is empty.
    fn from_variables(value_of: impl Fn(&str) -> Option<String>) -> Self {
        let in_either_case = |name: &str| value_of(&name.to_lowercase()).or_else(|| value_of(name));
        let setting = |variable: &'static str| match in_either_case(variable)?.trim() {
            "" => None,
            url => match Proxy::new(url) {
                Ok(proxy) => Some(ProxySetting::Valid(proxy)),
                Err(_) => Some(ProxySetting::Invalid { variable }),
            },
        };
        Self {
            http: setting("HTTP_PROXY").or_else(|| setting("ALL_PROXY")),
            https: setting("HTTPS_PROXY").or_else(|| setting("ALL_PROXY")),
            exceptions: in_either_case("NO_PROXY").unwrap_or_default(),
        }
    }

    pub fn for_every_scheme(proxy: Proxy, exceptions: String) -> Self {
        Self {
            http: Some(ProxySetting::Valid(proxy.clone())),
            https: Some(ProxySetting::Valid(proxy)),
            exceptions,
        }
    }

    pub(super) fn proxy_for(&self, uri: &Uri) -> Result<Option<Proxy>, ureq::Error> {
        let destination = Destination::of(uri);
        let exceptions = self.exceptions.to_lowercase();
        let mut exceptions = exceptions.split(',').flat_map(str::split_whitespace);
        if exceptions.any(|exception| destination.is_covered_by(exception)) {
            return Ok(None);
        }
        let setting = match destination.scheme {
            "https" => &self.https,
            _ => &self.http,
        };
        match setting {
            None => Ok(None),
            Some(ProxySetting::Valid(proxy)) => Ok(Some(proxy.clone())),
            Some(ProxySetting::Invalid { variable }) => Err(ureq::Error::Other(
                format!("{variable} is not the address of a proxy").into(),
            )),
        }
    }
}

struct Destination<'a> {
    scheme: &'a str,
    host: String,
    port: u16,
}

impl<'a> Destination<'a> {
    fn of(uri: &'a Uri) -> Self {
        let scheme = uri.scheme_str().unwrap_or("http");
        let default_port = if scheme == "https" { 443 } else { 80 };
        Self {
            scheme,
            host: bare_host(uri.host().unwrap_or_default()).to_lowercase(),
            port: uri.port_u16().unwrap_or(default_port),
        }
    }

    /// An exception is `[SCHEME://]HOSTS[:PORT]`.
    fn is_covered_by(&self, exception: &str) -> bool {
        let (scheme, rest) = exception
            .split_once("://")
            .unwrap_or((self.scheme, exception));
        if scheme != self.scheme {
            return false;
        }
        // Address ranges, and IPv6 addresses without brackets, are no authorities.
        match rest.trim_end_matches('/').parse::<Authority>() {
            Ok(authority) => {
                authority.port_u16().is_none_or(|port| port == self.port)
                    && self.is_among(bare_host(authority.host()))
            }
            Err(_) => self.is_among(rest),
        }
    }

    fn is_among(&self, hosts: &str) -> bool {
        if let Some(start) = hosts.strip_suffix('*') {
            return self.host.starts_with(start);
        }
        if let Ok(address) = self.host.parse::<IpAddr>() {
            return match hosts.parse::<IpNet>() {
                Ok(range) => range.contains(&address),
                Err(_) => hosts.parse() == Ok(address),
            };
        }
        let domain = hosts.trim_start_matches(['*', '.']);
        !domain.is_empty() && (self.host == domain || self.host.ends_with(&format!(".{domain}")))
    }
}

/// Without the brackets of an IPv6 address, or the dot that may end a domain.
fn bare_host(host: &str) -> &str {
    host.trim_matches(['[', ']']).trim_end_matches('.')
}

#[cfg(test)]
mod tests {
    use super::*;

    fn rules(variables: &[(&str, &str)]) -> ProxyRules {
        ProxyRules::from_variables(|wanted| {
            let (_, value) = variables.iter().find(|(name, _)| *name == wanted)?;
            Some(value.to_string())
        })
    }

    /// The host of the proxy that these variables give for `url`.
    fn chosen(variables: &[(&str, &str)], url: &str) -> Option<String> {
        let proxy = rules(variables).proxy_for(&url.parse().unwrap()).unwrap()?;
        Some(proxy.host().to_owned())
    }

    #[test]
    fn each_scheme_has_its_own_variable() {
        let secure_only = [("https_proxy", "http://secure.test:3128")];
        assert_eq!(chosen(&secure_only, "http://s3.test/a"), None);
        assert_eq!(
            chosen(&secure_only, "https://s3.test/a").unwrap(),
            "secure.test"
        );
        let with_fallback = [secure_only[0], ("ALL_PROXY", "any.test:3128")];
        assert_eq!(
            chosen(&with_fallback, "http://s3.test/a").unwrap(),
            "any.test"
        );
        assert_eq!(
            chosen(&with_fallback, "https://s3.test/a").unwrap(),
            "secure.test"
        );
    }

    #[test]
    fn lower_case_wins() {
        let url = "http://s3.test/";
        let upper = ("HTTP_PROXY", "upper.test");
        assert_eq!(
            chosen(&[upper, ("http_proxy", "lower.test")], url).unwrap(),
            "lower.test"
        );
        assert_eq!(chosen(&[upper, ("http_proxy", "")], url), None);
    }

    #[test]
    fn a_bad_proxy_is_an_error_only_where_it_would_be_used() {
        let variables = [("HTTPS_PROXY", "ftp://me:secret@proxy.test")];
        assert_eq!(chosen(&variables, "http://s3.test/"), None);
        let error = rules(&variables).proxy_for(&Uri::from_static("https://s3.test/"));
        let message = error.unwrap_err().to_string();
        assert!(message.contains("HTTPS_PROXY") && !message.contains("secret"));
    }

    #[test]
    fn exceptions_cover_subdomains_ports_and_address_ranges() {
        for (exceptions, url, is_direct) in [
            ("*", "http://a.test", true),
            (", ,", "http://a.test", false),
            ("team.test", "http://team.test:9000", true),
            ("Team.test", "http://S3.team.Test.", true),
            ("team.test", "http://steam.test", false),
            ("team.test", "http://team.test.other.test", false),
            ("a.test , .lab.test,", "http://lab.test", true),
            ("a.test lab.test", "http://s3.lab.test", true),
            ("*.lab.test", "http://s3.lab.test", true),
            ("a.test:9000", "http://a.test:9000", true),
            ("a.test:9000", "http://a.test:9001", false),
            ("a.test:443", "https://a.test", true),
            ("http://a.test/", "http://a.test", true),
            ("http://a.test", "https://a.test", false),
            ("192.0.2.0/28", "http://192.0.2.9", true),
            ("192.0.2.0/28", "http://192.0.2.16", false),
            ("192.0.2.*", "http://192.0.2.16", true),
            ("192.0.2.9:80", "http://192.0.2.9", true),
            ("2.9", "http://192.0.2.9", false),
            ("::1", "http://[::1]:9000", true),
            ("[::1]:9000", "http://[::1]:9000", true),
            ("2001:db8::/32", "http://[2001:db8::5]", true),
        ] {
            let variables = [("ALL_PROXY", "proxy.test:3128"), ("NO_PROXY", exceptions)];
            assert_eq!(
                chosen(&variables, url).is_none(),
                is_direct,
                "{url} in {exceptions}"
            );
        }
    }
}
