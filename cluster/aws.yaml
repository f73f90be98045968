AWSTemplateFormatVersion: "2010-09-09"
Description: The bucket, security group and roles that vistaray's cluster.yaml needs.

Parameters:
  SshFrom:
    Type: String
    Description: The only addresses that may connect, such as 203.0.113.7/32.
    AllowedPattern: ^(\d{1,3}\.){3}\d{1,3}/(1[6-9]|2\d|3[0-2])$

Resources:
  Bucket:
    Type: AWS::S3::Bucket
    DeletionPolicy: Retain
    UpdateReplacePolicy: Retain

  SecurityGroup:
    Type: AWS::EC2::SecurityGroup
    Properties:
      GroupDescription: SSH from one place, and anything between the nodes
      SecurityGroupIngress:
        - {IpProtocol: tcp, FromPort: 22, ToPort: 22, CidrIp: {Ref: SshFrom}}
  BetweenNodes:
    Type: AWS::EC2::SecurityGroupIngress
    Properties:
      GroupId: {Fn::GetAtt: [SecurityGroup, GroupId]}
      SourceSecurityGroupId: {Fn::GetAtt: [SecurityGroup, GroupId]}
      IpProtocol: "-1"

  BucketAccess:
    Type: AWS::IAM::ManagedPolicy
    Properties:
      PolicyDocument:
        Version: "2012-10-17"
        Statement:
          - Effect: Allow
            Action: [s3:ListBucket, s3:GetObject, s3:PutObject, s3:DeleteObject, s3:AbortMultipartUpload]
            Resource: [{Fn::GetAtt: [Bucket, Arn]}, {Fn::Sub: "${Bucket.Arn}/*"}]

  WorkerRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}]
      ManagedPolicyArns: [{Ref: BucketAccess}]
  WorkerProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: vistaray-worker, Roles: [{Ref: WorkerRole}]}

  HeadRole:
    Type: AWS::IAM::Role
    Properties:
      AssumeRolePolicyDocument:
        Version: "2012-10-17"
        Statement: [{Effect: Allow, Principal: {Service: ec2.amazonaws.com}, Action: sts:AssumeRole}]
      ManagedPolicyArns: [{Ref: BucketAccess}]
      Policies:
        - PolicyName: autoscaler
          PolicyDocument:
            Version: "2012-10-17"
            Statement:
              - Effect: Allow
                Action: [ec2:Describe*, ec2:RunInstances, ec2:TerminateInstances, ec2:CreateTags]
                Resource: "*"
              - Effect: Allow
                Action: ssm:GetParameters
                Resource: {Fn::Sub: "arn:${AWS::Partition}:ssm:*::parameter/aws/service/deeplearning/*"}
              - Effect: Allow
                Action: iam:PassRole
                Resource: {Fn::GetAtt: [WorkerRole, Arn]}
  HeadProfile:
    Type: AWS::IAM::InstanceProfile
    Properties: {InstanceProfileName: vistaray-head, Roles: [{Ref: HeadRole}]}

Outputs:
  Bucket: {Value: {Ref: Bucket}}
  SecurityGroup: {Value: {Fn::GetAtt: [SecurityGroup, GroupId]}}
