# The demo, with each hospital in its own containers: `docker compose up`.
# The two sites share one volume, which contains only their public identity cards. The bundle is sent over gRPC.
name: segbridge

x-side: &side
  extends: {file: deploy/hardened.yml, service: hardened}
  build: .
  entrypoint: [sh, -euc]

x-source: &source
  <<: *side
  working_dir: /source
  volumes: ["source:/source", "cards:/cards"]

x-target: &target
  <<: *side
  working_dir: /target
  volumes: ["target:/target", "cards:/cards"]

x-coordinator: &coordinator
  <<: *side
  profiles: [federation]
  working_dir: /source
  volumes: ["coordinator:/source", "federation-cards:/cards"]

x-north: &north
  <<: *coordinator
  volumes: ["north:/source", "federation-cards:/cards"]
  environment: {MEMBER: north, SEED: "1"}

x-south: &south
  <<: *coordinator
  volumes: ["south:/source", "federation-cards:/cards"]
  environment: {MEMBER: south, SEED: "2"}

x-federation-target: &federation-target
  <<: *coordinator
  working_dir: /target
  volumes: ["federation-target:/target", "federation-cards:/cards"]

services:
  target-init:
    <<: *target
    network_mode: none
    command:
      - |
        segbridge phantoms /target/data --contrast mr
        segbridge target init /target/site --name demo-target --card /cards/target.json

  source-train:
    <<: *source
    network_mode: none
    depends_on:
      target-init: {condition: service_completed_successfully}
    command:
      - |
        segbridge phantoms /source/data --contrast ct
        segbridge source init /source/site --name demo-source --host source --card /cards/source.json
        segbridge trust /source/site /cards/target.json
        segbridge source train /source/site /source/data --preset ${PRESET:-default} --steps ${TRAIN_STEPS:-1200}
        segbridge source release /source/site --to demo-target --approved-by demo

  source:
    <<: *source
    depends_on:
      source-train: {condition: service_completed_successfully}
    command:
      - exec segbridge source serve /source/site --listen 0.0.0.0:50051
    healthcheck: &serving
      test: [CMD, segbridge, source, health, /source/site, "localhost:50051"]
      interval: 5s
      timeout: 30s
      retries: 12

  target:
    <<: *target
    depends_on:
      source: {condition: service_healthy}
    environment: {SOURCE: source}
    command: &adapt-and-score
      - |
        segbridge trust /target/site /cards/$$SOURCE.json
        segbridge target fetch /target/site $$SOURCE:50051
        segbridge target predict /target/site /target/data/imagesTs /target/unadapted
        segbridge target adapt /target/site /target/data/imagesTr --method ${METHOD:-auto} --steps ${ADAPT_STEPS:-450}
        segbridge target predict /target/site /target/data/imagesTs /target/predictions
        echo "Synthetic phantoms, before adaptation:"
        segbridge evaluate /target/unadapted /target/data/labelsTs
        echo "Synthetic phantoms, after adaptation:"
        segbridge evaluate /target/predictions /target/data/labelsTs

  # Federated training with two members and a coordinator: `docker compose --profile federation up federation-target`.
  federation-target-init:
    <<: *federation-target
    network_mode: none
    command:
      - |
        segbridge phantoms /target/data --contrast mr
        segbridge target init /target/site --name demo-target --card /cards/target.json

  coordinator-init:
    <<: *coordinator
    network_mode: none
    command:
      - segbridge source init /source/site --name coordinator --host coordinator --host coordinator-train --card /cards/coordinator.json

  north-init:
    <<: *north
    network_mode: none
    depends_on: &cards-exist
      coordinator-init: {condition: service_completed_successfully}
      federation-target-init: {condition: service_completed_successfully}
    command: &member-init
      - |
        segbridge phantoms /source/data --contrast ct --seed $$SEED
        segbridge source init /source/site --name $$MEMBER --card /cards/$$MEMBER.json
        segbridge trust /source/site /cards/coordinator.json

  south-init:
    <<: *south
    network_mode: none
    depends_on: *cards-exist
    command: *member-init

  coordinator-train:
    <<: *coordinator
    depends_on: &members-exist
      north-init: {condition: service_completed_successfully}
      south-init: {condition: service_completed_successfully}
    command:
      - |
        for card in north south target; do segbridge trust /source/site /cards/$$card.json; done
        segbridge federation coordinate /source/site --listen 0.0.0.0:50052 --member north --member south --steps ${TRAIN_STEPS:-800}

  north:
    <<: *north
    depends_on: *members-exist
    command: &member-join
      - |
        segbridge federation join /source/site /source/data --coordinator coordinator --at coordinator-train:50052
        rm -f /cards/$$MEMBER.approval
        segbridge federation approve /source/site --to /cards/target.json --approved-by demo --out /cards/$$MEMBER.approval

  south:
    <<: *south
    depends_on: *members-exist
    command: *member-join

  coordinator:
    <<: *coordinator
    depends_on:
      coordinator-train: {condition: service_completed_successfully}
      north: {condition: service_completed_successfully}
      south: {condition: service_completed_successfully}
    command:
      - |
        segbridge source release /source/site --to demo-target --approved-by demo --approval /cards/north.approval --approval /cards/south.approval
        exec segbridge source serve /source/site --listen 0.0.0.0:50051
    healthcheck: *serving

  federation-target:
    <<: *federation-target
    environment: {SOURCE: coordinator}
    depends_on:
      coordinator: {condition: service_healthy}
    command: *adapt-and-score

  # A study goes into a PACS and its SEG comes back: `docker compose --profile pacs up pacs-demo`.
  # It uses the model that the services above have adapted. Orthanc's pages are at http://localhost:8042.
  pacs:
    <<: *side
    profiles: [pacs]
    build: deploy/orthanc
    working_dir: /work
    volumes: ["pacs:/work"]
    ports: ["127.0.0.1:8042:8042"]
    environment: {HTTP_PORT: "8042", REMOTE_ACCESS: "true", PLUGINS: /usr/share/orthanc/plugins}
    command:
      - |
        cat > /work/orthanc.json <<END
        {
          "Name": "Demo PACS, for synthetic scans only",
          "StorageDirectory": "/work/storage",
          "HttpPort": $$HTTP_PORT,
          "RemoteAccessAllowed": $$REMOTE_ACCESS,
          "AuthenticationEnabled": false,
          "DicomServerEnabled": false,
          "Plugins": ["$$PLUGINS/libOrthancDicomWeb.so"]
        }
        END
        exec Orthanc /work/orthanc.json

  pacs-target:
    <<: *target
    profiles: [pacs]
    depends_on:
      target: {condition: service_completed_successfully}
      pacs: {condition: service_started}
    command:
      - |
        grep -q '^\[series\]' /target/site/site.toml || printf '\n[series]\nmodalities = ["MR"]\n' >> /target/site/site.toml
        exec segbridge target serve /target/site --dicomweb http://pacs:8042/dicom-web --settle 1
    healthcheck:
      <<: *serving
      test: [CMD, segbridge, target, health, /target/site]

  pacs-demo:
    <<: *side
    profiles: [pacs]
    working_dir: /work
    volumes: ["pacs-demo:/work"]
    depends_on:
      pacs-target: {condition: service_healthy}
    command:
      - |
        segbridge phantoms /work/data --contrast mr --train 1 --test 0 --seed 1 --dicom
        archive="dicomweb_client --url http://pacs:8042/dicom-web"
        $$archive store instances /work/data/imagesTr/*/*.dcm
        echo "Sent a study. Waiting for its segmentation."
        for attempt in $$(seq 100); do
          sleep 2
          $$archive search series --filter Modality=SEG --field SeriesDescription --dicomize | grep -E 'Modality|Patient ID|Series Description' && exit
        done
        exit 1

volumes:
  pacs:
  pacs-demo:
  coordinator:
  north:
  south:
  federation-target:
  federation-cards:
  source:
  target:
  cards:
