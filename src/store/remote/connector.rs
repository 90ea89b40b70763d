//! Carries `object_store`'s requests over ureq, so that the program has one HTTP client.
//!
//! ureq blocks, so each call into it runs on one of tokio's blocking threads. The caller can then
//! stop waiting at its deadline, whatever the server does.

use std::io::{ErrorKind, Read};
use std::sync::Arc;
use std::time::Duration;

use async_trait::async_trait;
use bytes::Bytes;
use futures_util::stream;
use http_body::Frame;
use http_body_util::{BodyExt, StreamBody};
use object_store::client::{
    HttpClient, HttpConnector, HttpError, HttpErrorKind, HttpRequest, HttpResponse,
    HttpResponseBody, HttpService,
};
use object_store::{ClientConfigKey, ClientOptions};
use ureq::http::{HeaderValue, Method, Request, Response, header, request};
use ureq::{Agent, Body, BodyReader, Proxy, Timeout};

use super::outage::Outage;
use super::service_error::ServiceError;
use super::variables::is_true;
use crate::http::{Client, ProxyRules, Trust};

/// How much of a response one call on a blocking thread reads.
const CHUNK_BYTES: usize = 1 << 20;
/// Enough that transfers which run side by side all keep their connections.
const IDLE_CONNECTIONS: usize = 16;
const MAX_ERROR_BYTES: u64 = 64 << 10;

#[derive(Debug)]
pub struct UreqConnector {
    /// How long callers wait for an answer.
    pub timeout: Duration,
}

impl HttpConnector for UreqConnector {
    fn connect(&self, options: &ClientOptions) -> object_store::Result<HttpClient> {
        match UreqService::new(options, self.timeout) {
            Ok(service) => Ok(HttpClient::new(service)),
            Err(error) => Err(object_store::Error::Generic {
                store: "HTTP client",
                source: error.into(),
            }),
        }
    }
}

#[derive(Debug)]
struct UreqService {
    client: Arc<Client>,
    outage: Outage,
}

impl UreqService {
    fn new(options: &ClientOptions, timeout: Duration) -> anyhow::Result<Self> {
        let option = |key| options.get_config_value(&key);
        let is_on = |key| option(key).is_some_and(|value| is_true(&value));

        let connect_timeout = match option(ClientConfigKey::ConnectTimeout) {
            Some(text) => Some(humantime::parse_duration(&text)?),
            None => None,
        };
        // This only frees the thread of a request whose caller has given up already.
        let longest_silence = Some(timeout.saturating_add(Duration::from_secs(5)));
        let config = Agent::config_builder()
            .https_only(!is_on(ClientConfigKey::AllowHttp))
            .timeout_connect(connect_timeout)
            .timeout_per_read(longest_silence)
            .timeout_per_write(longest_silence)
            .max_idle_connections(IDLE_CONNECTIONS)
            .max_idle_connections_per_host(IDLE_CONNECTIONS);
        let trust = if is_on(ClientConfigKey::AllowInvalidCertificates) {
            Trust::anyone()
        } else {
            Trust::from_variables(&["AWS_CA_BUNDLE"])
        };

        let proxies = match option(ClientConfigKey::ProxyUrl) {
            Some(url) => {
                let exceptions = option(ClientConfigKey::ProxyExcludes).unwrap_or_default();
                ProxyRules::for_every_scheme(Proxy::new(&url)?, exceptions)
            }
            None => ProxyRules::from_environment(),
        };
        Ok(Self {
            client: Arc::new(Client::new(config, trust, proxies)),
            outage: Outage::new(timeout),
        })
    }

    async fn send(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let (mut head, body) = request.into_parts();
        let body = body.collect().await?.to_bytes();
        // A server that refuses a large upload may hang up in its middle, and its reason is lost. So
        // the next try lets it answer first.
        if self.outage.is_ongoing() && head.method == Method::PUT && !body.is_empty() {
            let wait = HeaderValue::from_static("100-continue");
            head.headers.insert(header::EXPECT, wait);
        }
        let exchange = Exchange {
            client: self.client.clone(),
            body,
            head: head.clone(),
        };
        let response = on_blocking_thread(move || exchange.run()).await?;
        if !response.status().is_success() {
            return read_failure(&head, response).await;
        }
        Ok(response.map(|body| {
            let chunks = stream::try_unfold(body.into_reader(), next_chunk);
            HttpResponseBody::new(StreamBody::new(chunks))
        }))
    }
}

#[async_trait]
impl HttpService for UreqService {
    async fn call(&self, request: HttpRequest) -> Result<HttpResponse, HttpError> {
        let error = match self.send(request).await {
            Ok(response) => {
                self.outage.end();
                return Ok(response);
            }
            Err(error) => error,
        };
        let has_connected = error.kind() != HttpErrorKind::Connect;
        if error.kind() == HttpErrorKind::Unknown || self.outage.allows_retry(has_connected) {
            return Err(error);
        }
        // `object_store` never tries this kind again.
        Err(HttpError::new(HttpErrorKind::Unknown, error))
    }
}

/// One request, with all that a thread needs to send it.
struct Exchange {
    client: Arc<Client>,
    head: request::Parts,
    body: Bytes,
}

impl Exchange {
    fn run(self) -> Result<Response<Body>, ureq::Error> {
        if matches!(self.head.method, Method::PUT | Method::POST) {
            return self
                .client
                .send(Request::from_parts(self.head, &self.body[..]));
        }
        // S3 reports a wrong region as a redirect to nowhere. That comes back as a response, which
        // names the right one.
        self.client
            .follow(Request::from_parts(self.head, ()), &[], |_| true)
    }
}

/// `object_store` keeps only the text of a failure, and of a redirect not even that. So a failure
/// goes back to it as an error that holds what the service said.
async fn read_failure(
    request: &request::Parts,
    response: Response<Body>,
) -> Result<HttpResponse, HttpError> {
    let (head, body) = response.into_parts();
    let text = on_blocking_thread(move || {
        let mut text = Vec::new();
        let mut limited = body.into_reader().take(MAX_ERROR_BYTES);
        limited.read_to_end(&mut text)?;
        Ok(text)
    })
    .await?;
    match ServiceError::new(request, &head, &text) {
        Some(error) if error.may_pass() => Err(HttpError::new(HttpErrorKind::Request, error)),
        Some(error) => Err(HttpError::new(HttpErrorKind::Unknown, error)),
        None => Ok(HttpResponse::from_parts(head, Bytes::new().into())),
    }
}

/// The next part of a response's body, and the reader of the rest.
async fn next_chunk(
    mut reader: BodyReader<'static>,
) -> Result<Option<(Frame<Bytes>, BodyReader<'static>)>, HttpError> {
    on_blocking_thread(move || {
        let mut chunk = Vec::new();
        let mut limited = reader.by_ref().take(CHUNK_BYTES as u64);
        if limited.read_to_end(&mut chunk)? == 0 {
            return Ok(None);
        }
        Ok(Some((Frame::data(chunk.into()), reader)))
    })
    .await
}

async fn on_blocking_thread<T: Send + 'static>(
    work: impl FnOnce() -> Result<T, ureq::Error> + Send + 'static,
) -> Result<T, HttpError> {
    match tokio::task::spawn_blocking(work).await {
        Ok(Ok(value)) => Ok(value),
        Ok(Err(ureq::Error::Io(error))) => Err(HttpError::new(kind_of_io(&error), error)),
        Ok(Err(error)) => Err(HttpError::new(kind_of(&error), error)),
        Err(error) => Err(HttpError::new(HttpErrorKind::Unknown, error)),
    }
}

/// The kind decides whether `object_store` tries again.
fn kind_of(error: &ureq::Error) -> HttpErrorKind {
    match error {
        ureq::Error::HostNotFound
        | ureq::Error::ConnectionFailed
        | ureq::Error::ConnectProxyFailed(_)
        | ureq::Error::Timeout(Timeout::Resolve | Timeout::Connect) => HttpErrorKind::Connect,
        ureq::Error::Timeout(_) => HttpErrorKind::Timeout,
        _ => HttpErrorKind::Unknown,
    }
}

fn kind_of_io(error: &std::io::Error) -> HttpErrorKind {
    match error.kind() {
        ErrorKind::TimedOut => HttpErrorKind::Timeout,
        ErrorKind::ConnectionAborted | ErrorKind::ConnectionReset => HttpErrorKind::Interrupted,
        // A server may close an idle connection just as it is used again.
        ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe => HttpErrorKind::Request,
        // What is left are failures to find or reach the host.
        _ => HttpErrorKind::Connect,
    }
}

#[cfg(test)]
mod tests {
    use std::io::{BufRead, BufReader, Write};
    use std::net::TcpListener;

    use object_store::ObjectStoreExt;
    use object_store::aws::AmazonS3Builder;

    use super::*;

    const FOUND: &str = "HTTP/1.1 200 OK\r\nconnection: close\r\ncontent-length: 2\r\n\r\nhi";
    const HANG_UP: &str = "";

    fn without_body(status: &str) -> String {
        format!("HTTP/1.1 {status}\r\nconnection: close\r\ncontent-length: 0\r\n\r\n")
    }

    /// Returns the address of a server that gives these answers, one to each connection.
    fn serve(answers: Vec<String>) -> String {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let address = format!("http://{}", listener.local_addr().unwrap());
        std::thread::spawn(move || {
            for answer in answers {
                let (mut connection, _) = listener.accept().unwrap();
                for line in BufReader::new(&connection).lines() {
                    if line.unwrap().is_empty() {
                        break;
                    }
                }
                connection.write_all(answer.as_bytes()).unwrap();
            }
        });
        address
    }

    fn download(endpoint: &str) -> object_store::Result<Bytes> {
        let timeout = Duration::from_secs(60);
        let bucket = AmazonS3Builder::new()
            .with_endpoint(endpoint)
            .with_bucket_name("bucket")
            .with_allow_http(true)
            .with_skip_signature(true)
            // This overrides any proxy in the environment with one that is never used.
            .with_proxy_url(endpoint)
            .with_proxy_excludes("*")
            .with_http_connector(UreqConnector { timeout })
            .build()?;
        let tokio = tokio::runtime::Builder::new_current_thread()
            .enable_time()
            .build()
            .unwrap();
        tokio.block_on(async { bucket.get(&"object".into()).await?.bytes().await })
    }

    #[test]
    fn a_hang_up_and_a_busy_server_are_tried_again() {
        let answers = vec![HANG_UP.into(), without_body("503 Busy"), FOUND.into()];
        assert_eq!(download(&serve(answers)).unwrap(), "hi");
    }

    #[test]
    fn a_download_follows_a_redirect() {
        let elsewhere = serve(vec![FOUND.into()]);
        let redirect = without_body(&format!("307 Elsewhere\r\nlocation: {elsewhere}/moved"));
        assert_eq!(download(&serve(vec![redirect])).unwrap(), "hi");
    }

    #[test]
    fn a_redirect_to_nowhere_points_at_the_region() {
        let error = download(&serve(vec![without_body("301 Moved")])).unwrap_err();
        assert!(error.to_string().contains("AWS_REGION"), "{error}");
    }
}
