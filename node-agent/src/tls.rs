//! TLS to servers that are not Drover's: those of artifacts, and tasks that are checked.

use std::io;
use std::sync::Arc;

use rustls::client::danger::{HandshakeSignatureValid, ServerCertVerified, ServerCertVerifier};
use rustls::pki_types::{CertificateDer, ServerName, UnixTime};
use rustls::{ClientConfig, DigitallySignedStruct, Error, RootCertStore, SignatureScheme};
use tokio::net::TcpStream;
use tokio_rustls::TlsConnector;
use tokio_rustls::client::TlsStream;

use crate::state::blocking;

/// A certificate that is refused gives an error of the kind `InvalidData`.
pub(crate) async fn secure(
    stream: TcpStream,
    name: String,
    is_verified: bool,
    protocol: &[u8],
) -> io::Result<TlsStream<TcpStream>> {
    let name = ServerName::try_from(name).map_err(|error| io::Error::new(io::ErrorKind::InvalidData, error))?;
    let mut config = blocking(move || config(is_verified)).await?.map_err(io::Error::other)?;
    config.alpn_protocols = vec![protocol.into()];
    TlsConnector::from(Arc::new(config)).connect(name, stream).await
}

/// With the host's authorities, as they are now.
fn config(is_verified: bool) -> Result<ClientConfig, Error> {
    let builder =
        ClientConfig::builder_with_provider(drover_client::crypto_provider()).with_safe_default_protocol_versions()?;
    if !is_verified {
        return Ok(builder.dangerous().with_custom_certificate_verifier(Arc::new(Anyone)).with_no_client_auth());
    }
    let mut roots = RootCertStore::empty();
    roots.add_parsable_certificates(rustls_native_certs::load_native_certs().certs);
    Ok(builder.with_root_certificates(roots).with_no_client_auth())
}

#[derive(Debug)]
struct Anyone;

impl ServerCertVerifier for Anyone {
    fn verify_server_cert(
        &self,
        _: &CertificateDer<'_>,
        _: &[CertificateDer<'_>],
        _: &ServerName<'_>,
        _: &[u8],
        _: UnixTime,
    ) -> Result<ServerCertVerified, Error> {
        Ok(ServerCertVerified::assertion())
    }

    fn verify_tls12_signature(
        &self,
        _: &[u8],
        _: &CertificateDer<'_>,
        _: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        Ok(HandshakeSignatureValid::assertion())
    }

    fn verify_tls13_signature(
        &self,
        message: &[u8],
        certificate: &CertificateDer<'_>,
        signature: &DigitallySignedStruct,
    ) -> Result<HandshakeSignatureValid, Error> {
        self.verify_tls12_signature(message, certificate, signature)
    }

    fn supported_verify_schemes(&self) -> Vec<SignatureScheme> {
        drover_client::crypto_provider().signature_verification_algorithms.supported_schemes()
    }
}
