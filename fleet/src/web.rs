//! The status page, Prometheus metrics and health. All of it is read-only.

mod login;
mod metrics;
mod view;

use std::{convert::Infallible, sync::Arc, time::Duration};

use axum::{
    Json, Router,
    body::Body,
    extract::{ConnectInfo, State},
    http::{StatusCode, header},
    response::IntoResponse,
    routing::get,
};
use futures_util::StreamExt;
use hyper_util::{
    rt::{TokioIo, TokioTimer},
    service::TowerToHyperService,
};
use roost_auth::password::Verifier;
use roost_proto::Encoding;
use tokio::{net::TcpListener, sync::Semaphore, task::JoinSet};

use self::{login::Site, view::Viewer};
use crate::{broker::BrokerMetrics, parts::Parts};

/// Further connections wait in the kernel. Without a limit they could use up the broker's file descriptors.
const MAX_CONNECTIONS: usize = 256;
const HEADER_PATIENCE: Duration = Duration::from_secs(10);
/// The page goes dark when it has missed a few of these.
const UPDATE_INTERVAL: Duration = Duration::from_secs(1);
const POLICY: &str = "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; img-src data:; form-action 'none'; frame-ancestors 'none'";

fn routes(site: Site) -> Router {
    let asset = |kind: &'static str, text: &'static str| {
        get(async move || {
            (
                [
                    (header::CONTENT_TYPE, kind),
                    (header::CONTENT_SECURITY_POLICY, POLICY),
                ],
                text,
            )
        })
    };
    Router::new()
        .route(
            "/",
            asset("text/html; charset=utf-8", include_str!("web/page.html")),
        )
        .route(
            "/page.css",
            asset("text/css; charset=utf-8", include_str!("web/page.css")),
        )
        .route(
            "/page.js",
            asset(
                "text/javascript; charset=utf-8",
                include_str!("web/page.js"),
            ),
        )
        .route(
            "/api/state",
            get(async |mut viewer: Viewer| {
                viewer
                    .update()
                    .await
                    .map(Json)
                    .ok_or(StatusCode::UNAUTHORIZED)
            }),
        )
        .route("/api/stream", get(stream))
        .route(
            "/metrics",
            get(async |viewer: Viewer| metrics::render(&viewer).await),
        )
        .route("/health", get(health))
        .with_state(site)
}

pub(crate) async fn serve(parts: Arc<Parts>, verifier: Arc<Verifier>, listeners: Vec<TcpListener>) {
    let routes = routes(Site { parts, verifier });
    let room = Arc::new(Semaphore::new(MAX_CONNECTIONS));
    let mut connections = JoinSet::new();
    while let Ok(permit) = room.clone().acquire_owned().await {
        while connections.try_join_next().is_some() {}
        let accepts = listeners.iter().map(|listener| Box::pin(listener.accept()));
        let (Ok((socket, peer)), ..) = futures_util::future::select_all(accepts).await else {
            tokio::time::sleep(Duration::from_millis(100)).await;
            continue;
        };
        _ = socket.set_nodelay(true);
        let routes =
            TowerToHyperService::new(routes.clone().layer(axum::Extension(ConnectInfo(peer))));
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

/// One JSON object a line, until the login is removed.
async fn stream(viewer: Viewer) -> impl IntoResponse {
    let updates =
        futures_util::stream::unfold((viewer, Duration::ZERO), async |(mut viewer, pause)| {
            tokio::time::sleep(pause).await;
            let update = viewer.update().await?;
            Some((update, (viewer, UPDATE_INTERVAL)))
        });
    let lines = updates
        .map(|update| Ok::<_, Infallible>([Encoding::Json.encode(&update), b"\n".into()].concat()));
    (
        [
            (header::CONTENT_TYPE, "application/x-ndjson"),
            (header::CACHE_CONTROL, "no-store"),
        ],
        Body::from_stream(lines),
    )
}

/// Needs no login, so it names no file and no box.
async fn health(State(Site { parts, .. }): State<Site>) -> (StatusCode, &'static str) {
    let metrics = match parts.link.own_broker() {
        Some(broker) => broker.metrics().await,
        None => Ok(BrokerMetrics::default()),
    };
    let problem = match metrics {
        Err(_) => "the broker has stopped\n",
        Ok(metrics) if metrics.is_store_failing => "the broker cannot write its store\n",
        _ if !parts.link.client().is_connected() => "the fleet service is not connected\n",
        _ if parts.jobs.is_failing() => "the job history cannot be written\n",
        _ => return (StatusCode::OK, "ok\n"),
    };
    (StatusCode::SERVICE_UNAVAILABLE, problem)
}
