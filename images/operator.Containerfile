# The operator. BASE needs Python 3.11 or newer, with venv.
ARG BASE=docker.io/library/python:3.11-slim

FROM ${BASE} AS build
WORKDIR /src
COPY pyproject.toml constraints.txt ./
# Dependencies first, so that a change to our code does not install them again.
RUN python3 -m venv /opt/rankwise \
    && python3 -c "import tomllib; print(*tomllib.load(open('pyproject.toml', 'rb'))['project']['dependencies'], sep='\n')" >needs.txt \
    && /opt/rankwise/bin/pip install --no-cache-dir -c constraints.txt -r needs.txt
COPY README.md LICENSE ./
COPY worker worker
COPY operator operator
COPY cli cli
RUN /opt/rankwise/bin/pip install --no-cache-dir --no-deps .

FROM ${BASE}
COPY --from=build /opt/rankwise /opt/rankwise
# The root file system will be read-only, so Python could never cache its own bytecode.
RUN python3 -m compileall -q -x 'test|lib2to3' "$(python3 -c 'import os; print(os.path.dirname(os.__file__))')"
ENV PATH=/opt/rankwise/bin:$PATH
USER 65532:65532
ENTRYPOINT ["rankwise-operator"]
