//! Who is asking: a login of the broker, by HTTP Basic.

use std::{net::SocketAddr, sync::Arc};

use axum::{
    extract::{ConnectInfo, FromRequestParts},
    http::{StatusCode, header, request},
    response::{IntoResponse, Response},
};
use http_auth_basic::Credentials;
use roost_auth::password::Verifier;

use super::view::Viewer;
use crate::parts::Parts;

/// What each request has at hand.
#[derive(Clone)]
pub(super) struct Site {
    pub(super) parts: Arc<Parts>,
    pub(super) verifier: Arc<Verifier>,
}

impl Site {
    async fn log_in(&self, request: &request::Parts) -> Option<Viewer> {
        let authorization = request.headers.get(header::AUTHORIZATION)?.to_str().ok()?;
        let basic = Credentials::from_header(authorization.into()).ok()?;
        let peer = request.extensions.get::<ConnectInfo<SocketAddr>>()?.ip();
        let candidates = self.parts.link.directory().candidates(&basic.user_id);
        let proved = self
            .verifier
            .verify(peer, candidates, basic.password.as_bytes());
        Some(Viewer::new(self.parts.clone(), proved.await?))
    }
}

#[axum::async_trait]
impl FromRequestParts<Site> for Viewer {
    type Rejection = Response;

    async fn from_request_parts(
        request: &mut request::Parts,
        site: &Site,
    ) -> Result<Self, Response> {
        // The page has a form of its own, and asks without credentials so that the browser shows no second one.
        let challenge = [(
            header::WWW_AUTHENTICATE,
            r#"Basic realm="Roost", charset="UTF-8""#,
        )];
        let refusal = (
            StatusCode::UNAUTHORIZED,
            challenge,
            "this needs a login of the broker\n",
        );
        site.log_in(request)
            .await
            .ok_or_else(|| refusal.into_response())
    }
}
