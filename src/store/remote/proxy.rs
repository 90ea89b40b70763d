//! Chooses the proxy for a request to S3.
//!
//! The HTTP client's own choice is not used: it would send an `http://` endpoint on the local
//! network through `HTTPS_PROXY`, and knows neither subdomains nor address ranges in `NO_PROXY`.

use std::net::IpAddr;

use ipnet::IpNet;
use ureq::Proxy;
use ureq::http::Uri;

#[derive(Debug)]
pub struct ProxyRules {
    http: Option<Proxy>,
    https: Option<Proxy>,
    /// Domains, addresses and address ranges that are reached directly, between commas.
    exceptions: String,
}

impl ProxyRules {
    /// Reads `HTTP_PROXY`, `HTTPS_PROXY`, `ALL_PROXY` and `NO_PROXY`, in either case.
    pub fn from_variables(variable: impl Fn(&str) -> Option<String>) -> Self {
        let in_either_case = |name: &str| variable(name).or_else(|| variable(&name.to_lowercase()));
        let proxy = |name: &str| Proxy::new(&in_either_case(name)?).ok();
        Self {
            http: proxy("HTTP_PROXY").or_else(|| proxy("ALL_PROXY")),
            https: proxy("HTTPS_PROXY").or_else(|| proxy("ALL_PROXY")),
            exceptions: in_either_case("NO_PROXY").unwrap_or_default(),
        }
    }

    pub fn for_every_scheme(proxy: Proxy, exceptions: String) -> Self {
        Self {
            http: Some(proxy.clone()),
            https: Some(proxy),
            exceptions,
        }
    }

    pub fn proxy_for(&self, uri: &Uri) -> Option<Proxy> {
        let host = uri.host()?.trim_matches(['[', ']']);
        let mut exceptions = self.exceptions.split(',');
        if exceptions.any(|exception| covers(exception.trim(), host)) {
            return None;
        }
        match uri.scheme_str() {
            Some("https") => self.https.clone(),
            _ => self.http.clone(),
        }
    }
}

fn covers(exception: &str, host: &str) -> bool {
    if exception == "*" {
        return true;
    }
    if let Ok(address) = host.parse::<IpAddr>() {
        return match exception.parse::<IpNet>() {
            Ok(range) => range.contains(&address),
            Err(_) => exception.parse() == Ok(address),
        };
    }
    let domain = exception.trim_start_matches('.').to_lowercase();
    let host = host.to_lowercase();
    !domain.is_empty() && (host == domain || host.ends_with(&format!(".{domain}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The host of the proxy that these variables give for `url`.
    fn chosen(variables: &[(&str, &str)], url: &str) -> Option<String> {
        let rules = ProxyRules::from_variables(|wanted| {
            let (_, value) = variables.iter().find(|(name, _)| *name == wanted)?;
            Some(value.to_string())
        });
        let proxy = rules.proxy_for(&url.parse().unwrap())?;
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
    fn exceptions_cover_subdomains_and_address_ranges() {
        let variables = [
            ("ALL_PROXY", "proxy.test:3128"),
            ("NO_PROXY", "team.test, .lab.test,192.0.2.0/28,::1,"),
        ];
        let is_direct = |host: &str| chosen(&variables, &format!("http://{host}:9000/")).is_none();
        for host in [
            "team.test",
            "S3.Team.test",
            "lab.test",
            "192.0.2.9",
            "[::1]",
        ] {
            assert!(is_direct(host), "{host}");
        }
        for host in ["steam.test", "team.test.other.test", "192.0.2.16"] {
            assert!(!is_direct(host), "{host}");
        }
    }
}
