//! The status page, Prometheus metrics and health. All of it is read-only.

mod view;

use std::{convert::Infallible, net::SocketAddr, sync::Arc, time::Duration};

use axum::{
    Json, Router,
    body::Body,
    extract::{ConnectInfo, FromRequestParts, State},
    http::{StatusCode, header, request::Parts},
    response::{IntoResponse, Response},
    routing::get,
};
use futures_util::StreamExt;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use tokio::{net::TcpListener, sync::Semaphore};

use self::view::Viewer;
use crate::service::Service;

/// Further connections wait in the kernel. Without a limit they could use up the broker's file descriptors.
const MAX_CONNECTIONS: usize = 256;
const HEADER_PATIENCE: Duration = Duration::from_secs(10);
/// The page goes dark when it has missed a few of these.
const UPDATE_INTERVAL: Duration = Duration::from_secs(1);
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; form-action 'none'; frame-ancestors 'none'";

pub(crate) async fn serve(service: Arc<Service>, listener: TcpListener) {
    let asset = |kind: &'static str, text: &'static str| {
        get(async move || ([(header::CONTENT_TYPE, kind), (header::CONTENT_SECURITY_POLICY, POLICY)], text))
    };
    let routes = Router::new()
        .route("/", asset("text/html; charset=utf-8", include_str!("web/page.html")))
        .route("/page.css", asset("text/css; charset=utf-8", include_str!("web/page.css")))
        .route("/page.js", asset("text/javascript; charset=utf-8", include_str!("web/page.js")))
        .route(
            "/api/state",
            get(async |mut viewer: Viewer| viewer.update().await.map(Json).ok_or(StatusCode::UNAUTHORIZED)),
        )
        .route("/api/stream", get(stream))
        .route("/metrics", get(async |viewer: Viewer| viewer.metrics().await))
        .route("/health", get(health))
        .with_state(service);
    let (room, mut connections) = (Arc::new(Semaphore::new(MAX_CONNECTIONS)), tokio::task::JoinSet::new());
    while let Ok(permit) = room.clone().acquire_owned().await {
        while connections.try_join_next().is_some() {}
        let Ok((socket, peer)) = listener.accept().await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        _ = socket.set_nodelay(true);
        let routes = TowerToHyperService::new(routes.clone().layer(axum::Extension(ConnectInfo(peer))));
        connections.spawn(async move {
            let mut http = hyper::server::conn::http1::Builder::new();
            _ = http
                .timer(TokioTimer::new())
                .header_read_timeout(HEADER_PATIENCE)
                .serve_connection(TokioIo::new(socket), routes)
                .await;
            drop(permit);
        });
    }
}

/// A broker login, by HTTP Basic.
#[axum::async_trait]
impl FromRequestParts<Arc<Service>> for Viewer {
    type Rejection = Response;

    async fn from_request_parts(parts: &mut Parts, service: &Arc<Service>) -> Result<Self, Response> {
        let credentials = || {
            let (scheme, encoded) =
                parts.headers.get(header::AUTHORIZATION)?.to_str().ok()?.split_once(' ')?;
            let text = String::from_utf8(data_encoding::BASE64.decode(encoded.as_bytes()).ok()?).ok()?;
            let (name, password) = text.split_once(':').filter(|_| scheme.eq_ignore_ascii_case("basic"))?;
            Some((
                parts.extensions.get::<ConnectInfo<SocketAddr>>()?.ip(),
                name.to_owned(),
                password.to_owned(),
            ))
        };
        if let Some((peer, name, password)) = credentials() {
            let login = service.directory.borrow().credentials(&name);
            let proved = service.verifier.verify(peer, login.clone(), password.as_bytes()).await;
            if let Some(login) = login.filter(|_| proved) {
                return Ok(Self::new(service.clone(), login));
            }
        }
        // The page has a form of its own, and asks without credentials so that the browser shows no second one.
        let challenge = [(header::WWW_AUTHENTICATE, r#"Basic realm="Roost", charset="UTF-8""#)];
        Err((StatusCode::UNAUTHORIZED, challenge, "this needs a login of the broker\n").into_response())
    }
}

/// One JSON object a line, until the login is removed.
async fn stream(viewer: Viewer) -> impl IntoResponse {
    let updates = futures_util::stream::unfold((viewer, Duration::ZERO), async |(mut viewer, pause)| {
        tokio::time::sleep(pause).await;
        let update = viewer.update().await?;
        Some((update, (viewer, UPDATE_INTERVAL)))
    });
    let lines = updates.map(|update| {
        Ok::<_, Infallible>([roost_proto::Encoding::Json.encode(&update), b"\n".into()].concat())
    });
    (
        [(header::CONTENT_TYPE, "application/x-ndjson"), (header::CACHE_CONTROL, "no-store")],
        Body::from_stream(lines),
    )
}

/// Needs no login, so it names no file and no box.
async fn health(State(service): State<Arc<Service>>) -> (StatusCode, &'static str) {
    let metrics = match &service.broker {
        Some(broker) => broker.metrics().await,
        None => Ok(Vec::new()),
    };
    let problem = match metrics {
        Err(_) => "the broker has stopped\n",
        Ok(metrics) if metrics.contains(&("store_failing", 1)) => "the broker cannot write its store\n",
        _ if !service.client.is_connected() => "the fleet service is not connected\n",
        _ if service.problem.lock().expect("not poisoned").is_some() => "the job history cannot be written\n",
        _ => return (StatusCode::OK, "ok\n"),
    };
    (StatusCode::SERVICE_UNAVAILABLE, problem)
}
