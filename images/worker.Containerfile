# The worker base: BASE with the library and `rankwise-worker`. BASE needs python3 3.10 or newer.
ARG BASE=docker.io/pytorch/pytorch:2.9.0-cuda12.8-cudnn9-runtime
FROM ${BASE}

# Copied rather than installed, so that it needs no pip and changes none of the image's packages.
COPY worker/rankwise /opt/rankwise/rankwise
COPY images/rankwise-worker /usr/local/bin/rankwise-worker
# For a BASE whose own user cannot write to site-packages, pass that user as BASE_USER.
ARG BASE_USER=0
USER 0
RUN site=$(python3 -c 'import site; print(site.getsitepackages()[0])') \
    && mkdir -p "$site" && echo /opt/rankwise >"$site/rankwise.pth" \
    && python3 -m compileall -q /opt/rankwise && rankwise-worker --version
USER ${BASE_USER}
ENTRYPOINT ["rankwise-worker"]
CMD ["--help"]
