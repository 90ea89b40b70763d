//! Sends requests, each through the proxy for its own address, and follows redirects.

use ureq::config::ConfigBuilder;
use ureq::http::{Request, Response, Uri, header};
use ureq::typestate::AgentScope;
use ureq::{Agent, AsSendBody, Body, Error};
use url::Url;

use super::certificates::Trust;
use super::proxy::ProxyRules;

const MAX_REDIRECTS: usize = 20;

#[derive(Debug)]
pub struct Client {
    agent: Agent,
    proxies: ProxyRules,
    empty_bundles: Vec<String>,
}

/// A response that sends the client elsewhere.
pub struct Redirect<'a> {
    pub response: &'a Response<Body>,
    /// Whether the new address belongs to the same service as the old one.
    pub stays_home: bool,
}

impl Client {
    /// `config` has the caller's time limits.
    pub fn new(config: ConfigBuilder<AgentScope>, trust: Trust, proxies: ProxyRules) -> Self {
        let config = config
            .tls_config(trust.tls)
            .http_status_as_error(false)
            // ureq would take one proxy for all of a chain of redirects.
            .max_redirects(0)
            .user_agent(concat!("qbuild/", env!("CARGO_PKG_VERSION")));
        Self {
            agent: config.build().into(),
            proxies,
            empty_bundles: trust.empty_bundles,
        }
    }

    /// Returns every status as a response, also a redirect.
    pub fn send(&self, request: Request<impl AsSendBody>) -> Result<Response<Body>, Error> {
        let proxy = self.proxies.proxy_for(request.uri())?;
        let request = self.agent.configure_request(request).proxy(proxy).build();
        self.agent.run(request).map_err(|error| self.explain(error))
    }

    /// Returns the first redirect that `should_follow` turns down, or else the last response.
    ///
    /// Credentials are dropped for good on a change of scheme, host or port, unless it is a change to
    /// one of `home_origins`.
    pub fn follow(
        &self,
        mut request: Request<()>,
        home_origins: &[&str],
        mut should_follow: impl FnMut(Redirect) -> bool,
    ) -> Result<Response<Body>, Error> {
        for _ in 0..=MAX_REDIRECTS {
            let response = self.send(request.clone())?;
            let url = url_of(request.uri())?;
            let Some(target) = redirect_target(&url, &response)? else {
                return Ok(response);
            };
            let stays_home = target.origin() == url.origin()
                || home_origins.contains(&target.origin().ascii_serialization().as_str());
            let redirect = Redirect {
                response: &response,
                stays_home,
            };
            if !should_follow(redirect) {
                return Ok(response);
            }
            if !stays_home {
                request.headers_mut().remove(header::AUTHORIZATION);
            }
            request.headers_mut().remove(header::HOST);
            *request.uri_mut() =
                Uri::try_from(target.as_str()).map_err(|_| Error::RedirectFailed)?;
        }
        Err(Error::TooManyRedirects)
    }

    /// Says what to do about a certificate that is not trusted.
    fn explain(&self, error: Error) -> Error {
        let Error::Io(io) = &error else {
            return error;
        };
        let Some(cause @ rustls::Error::InvalidCertificate(_)) =
            io.get_ref().and_then(|inner| inner.downcast_ref())
        else {
            return error;
        };
        let advice = if self.empty_bundles.is_empty() {
            "if a private authority signed it, name that one's PEM file in SSL_CERT_FILE".to_owned()
        } else {
            format!(
                "no certificate can be read from {}",
                self.empty_bundles.join(" or ")
            )
        };
        Error::Other(format!("{cause}; {advice}").into())
    }
}

fn url_of(uri: &Uri) -> Result<Url, Error> {
    Url::parse(&uri.to_string()).map_err(|error| Error::BadUri(error.to_string()))
}

fn redirect_target(url: &Url, response: &Response<Body>) -> Result<Option<Url>, Error> {
    if !response.status().is_redirection() {
        return Ok(None);
    }
    let Some(location) = response.headers().get(header::LOCATION) else {
        return Ok(None);
    };
    let target = url.join(&String::from_utf8_lossy(location.as_bytes()));
    Ok(Some(target.map_err(|_| Error::RedirectFailed)?))
}
