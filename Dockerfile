# The image that `cargo xtask package` makes without Docker.
FROM rust:1.95-bookworm AS build
WORKDIR /src
COPY . .
RUN cargo xtask package --root /image

FROM scratch
COPY --from=build /image /
ENTRYPOINT ["/penstock"]
